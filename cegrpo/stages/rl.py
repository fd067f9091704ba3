"""The RL loop: grow groups as the method asks, weigh each token by its advantage, and take a step."""

import math
from collections.abc import Mapping

from ml_collections import ConfigDict

from cegrpo.credit import methods
from cegrpo.credit.interface import Method, MethodSettings
from cegrpo.credit.weights import weigh
from cegrpo.rollout import dump
from cegrpo.rollout.metrics import step_metrics
from cegrpo.rollout.rollout import Environment, Rollout, numbered
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import inputs, opening, progress, row_counts, settings, testing
from cegrpo.stages.health import ForkWatch
from cegrpo.stages.loop import Batches, Loop
from cegrpo.stages.prefix_pool import PrefixPool
from cegrpo.stages.setup import Setup
from cegrpo.stages.splits import Split
from cegrpo.stages.update import train_step
from cegrpo.types import Group
from flaxvlm.model import LanguageModel
from flaxvlm.params import cast, merge, trainable


def run(setup: Setup, workdir: Workdir, env: Environment, data: Mapping[str, Split]) -> None:
    config, rl = setup.config, setup.config.rl
    start, env = progress.stage_before_rl(config, workdir), opening.with_drafts(env, workdir)
    pool = PrefixPool(setup, workdir, env, data["rl"].problems)
    trainer, loss = setup.trainer(env.tokenizer.allowed), settings.rl_loss(config)
    validate, budget = testing.validator(config, workdir, env, data), _token_budget(config, workdir)
    method, method_settings = settings.method_of(config), settings.method_settings(config, env.task)
    forks, normalizer = ForkWatch(method), method.normalizer or rl.normalizer
    progress.start(workdir, "rl")

    with Loop(workdir, "rl", pool.batches, validate, budget, inputs.validation_basis(workdir)) as loop:
        anchor = _reference(setup, workdir, start) if rl.kl else None  # First, or LoRA's base would be held twice.
        state = loop.resume(trainer.start(opening.load_weights(setup, workdir, start).policy))
        reference = merge(anchor, state.policy) if anchor is not None else None
        if validate and "rl" not in progress.begun(workdir):
            workdir.add_to_summary("rl_start", validate(state.policy))
        for step in loop:
            with loop.timed("prepare"):
                harvested_tokens = pool.refresh(step, state.policy)
            seed = (settings.rollout_seed(config), step)
            rollout = Rollout(env, state.policy, settings.rl_params(config), seed, rl.shuffle_rewards)
            groups = grow_groups(rollout, method, method_settings, pool.batches, step, rl.resample_rounds)
            metrics = step_metrics(rollout, groups, pool.batches.size)
            forks.see(step, rollout)
            row_counts.add_unfit(workdir, "rl", rollout.unfit)
            del rollout  # Its weights and its cache make room for the update.
            env.encoder.prefetch([prompt.problem for prompt in pool.batches.local_batch(step + 1).values()])
            with loop.timed("update"):
                trees = weigh(groups, normalizer, config.response.max_tokens, ties=loss.trains_ties)
                rate = pool.batches.learning_rate(step)
                state, update = train_step(trainer, state, trees, loss, rate, rl.updates_per_batch, reference)
            dump.save(workdir, step, groups, env.tokenizer.pieces, env.task.spans, rl.saved_trees)
            metrics["tokens/generated"] += harvested_tokens
            loop.record(step, state, update | metrics)
    progress.finish(config, workdir, "rl")


def grow_groups(
    rollout: Rollout, method: Method, settings: MethodSettings, batches: Batches, step: int, resample_rounds: int
) -> list[Group]:
    """Samples, forks, scores and credits."""

    def replacements(turn: int, count: int) -> list[Group]:
        prompts = batches.extra(step, turn, methods.online_prompts(count, method.online_share))
        return method.function(rollout, numbered(prompts), settings)

    groups = method.function(rollout, numbered(batches.local_batch(step)), settings)
    return methods.resampled(groups, replacements, resample_rounds)


def require_earlier_stages(config: ConfigDict, workdir: Workdir) -> None:
    progress.stage_before_rl(config, workdir)
    if settings.method_of(config).uses_pool and not progress.has_pool(workdir):
        raise UserError(f"{workdir.path} has no prefixes: run `cegrpo harvest`, or set rl.prefix_share=0")


def _reference(setup: Setup, workdir: Workdir, stage: str) -> LanguageModel:
    """The trained part of the policy that the KL term stays near."""
    return cast(trainable(opening.load_weights(setup, workdir, stage).policy), setup.dtype)


def _token_budget(config: ConfigDict, workdir: Workdir) -> float:
    """What the harvest has left of `rl.max_tokens`."""
    if not config.rl.max_tokens:
        return math.inf
    if not settings.method_of(config).uses_pool:
        return config.rl.max_tokens
    harvested = progress.read_json(workdir, "summary.json")["harvest"]["tokens"]
    if harvested >= config.rl.max_tokens:
        raise UserError(f"The harvest's {harvested} tokens leave nothing of rl.max_tokens: raise it")
    return config.rl.max_tokens - harvested
