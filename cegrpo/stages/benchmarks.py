"""Puts benchmarks to a stage's best weights, and saves the responses."""

import dataclasses
from collections.abc import Sequence

from cegrpo.evaluation.benchmarks import BenchmarkOptions, EvaluatedModel, collect_responses
from cegrpo.evaluation.outcomes import Outcome
from cegrpo.evaluation.responses import Responses
from cegrpo.evaluation.store import EvaluationStore
from cegrpo.evaluation.weights import fingerprint
from cegrpo.rollout.rollout import Environment, sample_all
from cegrpo.runtime.workdir import Workdir
from cegrpo.sampling.logits import SamplingParams
from cegrpo.stages import opening
from cegrpo.stages.setup import Setup
from cegrpo.stages.suites import read_suites
from cegrpo.types import Group, Problem, Prompt

PROBLEMS_PER_SLOT = 16  # In a chunk, which keeps all slots full for most of it.


def run(
    setup: Setup,
    workdir: Workdir,
    env: Environment,
    sources: Sequence[str],
    options: BenchmarkOptions,
    stage: str | None = None,
    label: str | None = None,
) -> EvaluationStore:
    """Starts or resumes an evaluation, which is then ready to be graded. All hosts call this together."""
    config = setup.config
    suites = read_suites(sources, options)
    weights = opening.load_weights(setup, workdir, stage)
    opening.create(setup, workdir)
    store = EvaluationStore.labelled(workdir, label or options.label(weights.stage))
    model = _evaluated_model(setup, opening.with_drafts(env, workdir), weights, options)
    scoring = {"task": config.task, "tolerance": config.reward.answer_tolerance, "sandbox": dict(config.sandbox)}
    collect_responses(store, suites, model, options, scoring)
    return store


def _evaluated_model(
    setup: Setup, env: Environment, weights: opening.Weights, options: BenchmarkOptions
) -> EvaluatedModel:
    config, plain_env = setup.config, env
    if options.plain is not None:
        plain_env = dataclasses.replace(env, encoder=env.encoder.with_instruction(options.plain))

    def sample(asked: BenchmarkOptions, problems: Sequence[Problem], seed: tuple[int, ...]) -> Responses:
        own_env = env if asked.plain is None else plain_env
        prompts = [Prompt(problem) for problem in problems]
        params = SamplingParams(config.response.max_tokens, asked.temperature, asked.top_k or 0, asked.top_p or 1.0)
        results = sample_all(own_env, weights.policy, prompts, asked.samples, params, (config.seed, *seed), score=False)
        return [_outcomes(result) if isinstance(result, Group) else result for result in results]

    settings = {
        "model": config.model.source,
        "stage": weights.stage,
        "step": weights.step,
        "weights": fingerprint(weights.policy),
        "dtype": setup.dtype.name,
        "instruction": plain_env.encoder.instruction,
        "seed": config.seed if options.temperature else None,
        "model.max_image_tokens": config.model.max_image_tokens,
        "prompt.max_tokens": config.prompt.max_tokens,
        "response.max_tokens": config.response.max_tokens,
    }
    slots = setup.sampler_config.slots * len(setup.decoding_mesh.devices)
    return EvaluatedModel(sample, settings, PROBLEMS_PER_SLOT * slots)


def _outcomes(group: Group) -> list[Outcome]:
    return [
        Outcome(group.prompt.problem.id, response, tokens=len(completion.ids), truncated=bool(completion.truncated))
        for response, completion in zip(group.responses, group.completions, strict=True)
    ]
