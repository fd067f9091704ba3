"""Responses and forks, by the path that RL takes."""

import math
import numbers

from ml_collections import ConfigDict

from cegrpo.api.results import Response, Tree
from cegrpo.credit.advantages import advantages_of
from cegrpo.rollout import dump
from cegrpo.rollout.rollout import Environment, sample_all
from cegrpo.runtime.errors import DataError, UserError
from cegrpo.sampling.logits import SamplingParams
from cegrpo.stages.opening import Weights
from cegrpo.stages.settings import advantage_of
from cegrpo.types import Group, Problem, Prompt, Skipped


def respond(
    config: ConfigDict, env: Environment, weights: Weights, problem: Problem, temperature: float, seed: int
) -> Response:
    group = _sample(config, env, weights, Prompt(problem), 1, temperature, seed)
    return _response(config, env, weights.stage, group, 0)


def fork(
    config: ConfigDict,
    env: Environment,
    weights: Weights,
    parent: Response,
    event: int,
    branches: int,
    temperature: float,
    seed: int,
) -> Tree:
    """The prefix is the parent's own token ids."""
    tokenizer, ids = env.tokenizer, parent.token_ids
    if not isinstance(branches, numbers.Integral) or branches < 1:
        raise UserError(f"branches must be a whole number from 1, not {branches!r}")
    known = max(ids) < len(tokenizer.allowed) and len(ids) <= config.response.max_tokens
    if not known or tokenizer.decode(ids) != parent.text or env.task.events(parent.text) != parent.events:
        raise UserError("The response is from an experiment with another tokenizer, task or length: fork it there")
    cut = env.events(ids)[event].start
    prompt = Prompt(parent.problem, ids[:cut], parent._entropies[:cut])
    group = _sample(config, env, weights, prompt, int(branches), temperature, seed)
    advantages = advantages_of(group.rewards, advantage_of(config), config.rl.tie_tolerance).tolist()
    record = dump.record(group.with_advantages(advantages), tokenizer.pieces, env.task.spans)
    responses = tuple(_response(config, env, weights.stage, group, branch) for branch in range(branches))
    return Tree(tokenizer.decode(prompt.prefix), responses, tuple(advantages), record)


def _sample(
    config: ConfigDict, env: Environment, weights: Weights, prompt: Prompt, branches: int, temperature: float, seed: int
) -> Group:
    """With RL's settings, so that its programs serve. A problem with no answer is not scored."""
    if not 0 <= temperature < math.inf:
        raise UserError(f"temperature must be 0, for greedy, or above, not {temperature!r}")
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**32:
        raise UserError(f"seed must be a whole number from 0 to 2**32 - 1, not {seed!r}")
    limits = (config.rl.top_k, config.rl.top_p) if temperature else ()
    params = SamplingParams(config.response.max_tokens, float(temperature), *limits)
    (result,) = sample_all(env, weights.policy, [prompt], branches, params, (seed,), score=bool(prompt.problem.answer))
    if isinstance(result, Skipped):
        raise DataError(f"The problem cannot be put to the model: {result.reason}")
    return result


def _response(config: ConfigDict, env: Environment, stage: str, group: Group, branch: int) -> Response:
    prompt, completion, text = group.prompt, group.completions[branch], group.responses[branch]
    reward, score = (group.rewards[branch], group.scores[branch]) if group.scores else (None, None)
    ids, entropies = (*prompt.prefix, *completion.ids.tolist()), (*prompt.entropies, *completion.entropies.tolist())
    shown = dump.events(env.tokenizer.pieces(ids), entropies, env.task.spans)
    sandbox = config.sandbox.to_dict() if env.task.runs_code else None
    return Response(prompt.problem, text, env.task.events(text), reward, score, stage, ids, entropies, shown, sandbox)
