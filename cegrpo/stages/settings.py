"""From the config to the plain values that the lower layers take, with the user's own code loaded where it is named."""

import dataclasses

from ml_collections import ConfigDict

from cegrpo.credit import advantages
from cegrpo.credit.interface import Method, MethodSettings
from cegrpo.credit.methods import load_method, online_prompts
from cegrpo.credit.selectors import SELECTORS, Selection
from cegrpo.runtime import seams
from cegrpo.sampling.logits import SamplingParams
from cegrpo.tasks.task import Task
from cegrpo.tasks.weights import RewardWeights
from cegrpo.training.losses import LOSSES, LossConfig, inspect_loss
from cegrpo.training.optimizer import AdamW, Optimizer


def method_of(config: ConfigDict) -> Method:
    return load_method(config.rl.method, config.rl.prefixes, config.rl.prefix_share)


def method_settings(config: ConfigDict, task: Task) -> MethodSettings:
    rl, method = config.rl, method_of(config)
    return MethodSettings(
        group_size=rl.group_size,
        fork_samples=fork_samples(config),
        advantage=advantage_of(config),
        tie_tolerance=rl.tie_tolerance,
        forks_per_prompt=rl.batch_size / online_prompts(rl.batch_size, method.online_share) - 1,
        selection=selection_of(config, task),
        longest_prefix=config.harvest.max_prefix_share * config.response.max_tokens,
        prefix_weight=rl.prefix_weight,
    )


def fork_samples(config: ConfigDict) -> int:
    return config.rl.fork_samples or method_of(config).fork_samples


def advantage_of(config: ConfigDict) -> advantages.Advantage:
    if config.rl.advantage == "grpo" and not config.rl.divide_by_std:
        return advantages.centred
    return seams.load_function("rl.advantage", config.rl.advantage, advantages.ADVANTAGES, "rewards")


def selection_of(config: ConfigDict, task: Task) -> Selection:
    harvest = config.harvest
    selector = seams.load_function("harvest.selector", harvest.selector, SELECTORS, "events", "rng", "settings")
    return Selection(harvest.margin, harvest.explore, task.kinds, selector)


def rl_loss(config: ConfigDict) -> LossConfig:
    rl = config.rl
    function = seams.load_function("rl.loss", rl.loss, LOSSES, "tokens", "settings")
    inspect_loss(function)
    return LossConfig(rl.temperature, (rl.clip_low, rl.clip_high), rl.kl, rl.correction_cap, function)


def optimizer_of(config: ConfigDict) -> Optimizer:
    own = config.optimizer
    built_in = {"adamw": AdamW(own.b1, own.b2, own.epsilon, own.weight_decay)}
    return Optimizer(
        seams.load_function("optimizer.function", own.function, built_in, "learning_rate"), own.max_grad_norm
    )


def reward_weights(config: ConfigDict) -> RewardWeights:
    return RewardWeights(**{key: value for key, value in config.reward.items() if key != "function"})


def rollout_seed(config: ConfigDict) -> int:
    return config.seed if config.rl.seed is None else config.rl.seed


def harvest_params(config: ConfigDict) -> SamplingParams:
    """RL's own settings, with the entropies that a selector reads. A model's generation config has no say."""
    rl = config.rl
    return SamplingParams(config.response.max_tokens, rl.temperature, rl.top_k, rl.top_p, config.harvest.entropy_top_k)


def rl_params(config: ConfigDict) -> SamplingParams:
    """Unless a selector reads them in each step, the entropies are over all tokens."""
    params = harvest_params(config)
    return params if method_of(config).online_share else dataclasses.replace(params, entropy_top_k=0)
