"""Responses and forks, by the path that RL takes."""

import dataclasses
import math
import numbers

from ml_collections import ConfigDict

from cegrpo import records
from cegrpo.credit import grpo
from cegrpo.credit.groups import Group, Start
from cegrpo.data.problem import DataError, Problem, Skipped
from cegrpo.evaluation.responder import Responder
from cegrpo.python.results import Response, Tree
from cegrpo.reward.score import Score
from cegrpo.sampling.requests import Completion
from cegrpo.sampling.tokens import Decoding


def respond(config: ConfigDict, responder: Responder, problem: Problem, temperature: float, seed: int) -> Response:
    start = Start(problem)
    if problem.answer:
        return _responses(config, responder, _group(config, responder, start, 1, temperature, seed))[0]
    decoding = _decoding(config, responder, start, temperature, seed)
    (part,) = responder.rollouts.sample_in_parts(responder.policy, {0: start}, 1, decoding, (seed,))
    return _response(config, responder, start, part[0][1][0], None, None)


def fork(
    config: ConfigDict, responder: Responder, parent: Response, event: int, branches: int, temperature: float, seed: int
) -> Tree:
    """The prefix is the parent's own token ids."""
    tokenizer, task = responder.rollouts.tokenizer, responder.rollouts.task
    if not isinstance(branches, numbers.Integral) or branches < 1:
        raise ValueError(f"branches must be a whole number from 1, not {branches!r}")
    known = max(parent.token_ids) < len(tokenizer.allowed) and len(parent.token_ids) <= config.response.max_tokens
    if not known or tokenizer.decode(parent.token_ids) != parent.text or task.events(parent.text) != parent.events:
        raise ValueError("The response is from an experiment with another tokenizer, task or length: fork it there")
    cut = task.spans(tokenizer.pieces(parent.token_ids))[event].start
    start = Start(parent.problem, parent.token_ids[:cut], parent._entropies[:cut])
    group = _group(config, responder, start, int(branches), temperature, seed)
    advantages = grpo.advantages(group.rewards, config.rl.tie_tolerance, config.rl.divide_by_std).tolist()
    record = records.record(group.credited(advantages), tokenizer.pieces, task.spans)
    return Tree(tokenizer.decode(start.prefix), _responses(config, responder, group), tuple(advantages), record)


def _group(config: ConfigDict, responder: Responder, start: Start, size: int, temperature: float, seed: int) -> Group:
    decoding = _decoding(config, responder, start, temperature, seed)
    (group,) = responder.rollouts.survey(responder.policy, [start], size, decoding, (seed,))
    return dataclasses.replace(group, start=start)  # A survey leaves the image out.


def _decoding(config: ConfigDict, responder: Responder, start: Start, temperature: float, seed: int) -> Decoding:
    """RL's, so that its programs serve. Refuses what the sampler would skip or misread."""
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be 0, for greedy, or above, not {temperature!r}")
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**32:
        raise ValueError(f"seed must be a whole number from 0 to 2**32 - 1, not {seed!r}")
    if isinstance(trunk := responder.rollouts.prompter.trunks([start.problem])[0], Skipped):
        raise DataError(f"The problem cannot be put to the model: {trunk.reason}")
    limits = (config.rl.top_k, config.rl.top_p) if temperature else ()
    return Decoding(config.response.max_tokens, float(temperature), *limits)


def _responses(config: ConfigDict, responder: Responder, group: Group) -> tuple[Response, ...]:
    branches = zip(group.completions, group.rewards, group.scores, strict=True)
    return tuple(_response(config, responder, group.start, *branch) for branch in branches)


def _response(
    config: ConfigDict,
    responder: Responder,
    start: Start,
    completion: Completion,
    reward: float | None,
    score: Score | None,
) -> Response:
    tokenizer, task = responder.rollouts.tokenizer, responder.rollouts.task
    ids, entropies = (*start.prefix, *completion.ids.tolist()), (*start.entropies, *completion.entropies.tolist())
    text, shown = tokenizer.decode(ids), records.events(tokenizer.pieces(ids), entropies, task.spans)
    sandbox = None if task.own else config.sandbox.to_dict()
    return Response(
        start.problem, text, task.events(text), reward, score, responder.stage, ids, entropies, shown, sandbox
    )
