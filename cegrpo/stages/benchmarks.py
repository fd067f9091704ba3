"""Puts benchmarks to a stage's best weights, and saves the responses."""

import dataclasses
from collections.abc import Mapping, Sequence

from cegrpo.evaluation.benchmarks import BenchmarkOptions, EvaluatedModel, collect_responses
from cegrpo.evaluation.grading import require_gradable
from cegrpo.evaluation.outcomes import Outcome
from cegrpo.evaluation.responses import Responses, Seed
from cegrpo.evaluation.store import EvaluationStore
from cegrpo.evaluation.weights import fingerprint
from cegrpo.rollout.rollout import Environment, sample_all
from cegrpo.runtime import digests
from cegrpo.runtime.workdir import Workdir
from cegrpo.sampling.logits import SamplingParams
from cegrpo.stages import opening
from cegrpo.stages.setup import Setup
from cegrpo.stages.suites import read_suites
from cegrpo.types import Group, Problem, Prompt

PROBLEMS_PER_SLOT = 16  # In a chunk, which keeps all slots full for most of it.
# The files of a model's folder that decide, beside its weights, what it is shown and what it says.
_PROCESSOR_FILES = ("*config.json", "tokenizer.json", "chat_template.*")


def run(
    setup: Setup,
    workdir: Workdir,
    env: Environment,
    sources: Sequence[str],
    options: BenchmarkOptions,
    stage: str | None = None,
    label: str | None = None,
    judged: bool = False,
) -> EvaluationStore:
    """Starts or resumes an evaluation, which is then ready to be graded, or `judged`. All hosts call this."""
    config = setup.config
    suites = read_suites(sources, options)
    for suite in suites:
        require_gradable(env.task, suite.problems, suite.name, judged)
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

    def sample(asked: BenchmarkOptions, problems: Mapping[int, Problem], seed: Seed) -> Responses:
        own_env = env if asked.plain is None else plain_env
        prompts = [Prompt(problem) for problem in problems.values()]
        params = _params(asked, config.response.max_tokens)
        results = sample_all(
            own_env,
            weights.policy,
            prompts,
            asked.samples,
            params,
            (config.seed, *seed),
            score=False,
            numbers=[*problems],
        )
        return [_outcomes(result) if isinstance(result, Group) else result for result in results]

    folder = setup.processor.folder
    settings = {
        "model": config.model.source,
        "stage": weights.stage,
        "step": weights.step,
        "weights": fingerprint(weights.policy),
        "tower": fingerprint(env.encoder.tower),
        "processor": digests.of_files(file for pattern in _PROCESSOR_FILES for file in folder.glob(pattern)),
        "dtype": setup.dtype.name,
        "instruction": plain_env.encoder.instruction,
        "system": env.encoder.system,
        "seed": config.seed if options.temperature else None,
        "model.max_image_tokens": config.model.max_image_tokens,
        "prompt.max_image_tokens": config.prompt.max_image_tokens,
        "prompt.max_tokens": config.prompt.max_tokens,
        "response.max_tokens": config.response.max_tokens,
    }
    if options.plain is not None and options.input == "own_code":
        settings["drafts_instruction"] = env.encoder.instruction
    return EvaluatedModel(sample, settings, PROBLEMS_PER_SLOT * setup.slots)


def _params(options: BenchmarkOptions, max_tokens: int) -> SamplingParams:
    limits = (options.top_k or 0, options.top_p or 1.0)
    penalty = options.repetition_penalty or 1.0
    return SamplingParams(max_tokens, options.temperature, *limits, repetition_penalty=penalty)


def _outcomes(group: Group) -> list[Outcome]:
    return [
        Outcome(group.prompt.problem.id, response, tokens=len(completion.ids), truncated=bool(completion.truncated))
        for response, completion in zip(group.responses, group.completions, strict=True)
    ]
