"""Refuses impossible values, and changes that a half-done run cannot take."""

import fnmatch
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from cegrpo.config.loading import ConfigError, flatten
from cegrpo.credit.methods import METHODS, is_online, prompts
from cegrpo.credit.selectors import SELECTORS
from cegrpo.credit.weights import NORMALIZERS
from cegrpo.reward.score import RewardWeights

STAGES = ("base", "sft", "harvest", "rl")

# What a value must be, the test of it, and the patterns of the keys that it applies to.
_Rule = tuple[str, Callable[[Any], bool], str]


def _one_of(names: Collection[str], patterns: str) -> _Rule:
    return f"one of {', '.join(names)}", lambda value: value in names, patterns


_RULES: list[_Rule] = [
    (
        "above 0",
        lambda value: 0 < value < math.inf,
        "*.max_tokens *.max_image_tokens data.limit.* *.tokens_per_device *.cpu_seconds *.memory_mb "
        "*.batch_size *.epochs *.learning_rate *_every harvest.problems harvest.responses rl.max_prefix_repeats "
        "rl.temperature rl.updates_per_batch optimizer.epsilon optimizer.max_grad_norm *_characters lora.alpha hosts.* "
        "rl.fork_samples sampler.slots sampler.pages sampler.tensor sampler.chunk *.prefill_tokens *.kept_tokens",
    ),
    (
        "0 or more",
        lambda value: 0 <= value < math.inf,
        "*.steps *top_k *.workers *.margin *.weight_decay rl.clip_high rl.tie_tolerance rl.saved_trees lora.rank "
        "rl.kl rl.resample_rounds",
    ),
    ("from 0 to 15", lambda value: 0 <= value <= 15, "sampler.draft_tokens"),
    ("from 0 to 1", lambda value: 0 <= value <= 1, "*.warmup harvest.explore rl.prefix_share rl.clip_low"),
    ("above 0 and at most 1", lambda value: 0 < value <= 1, "rl.top_p"),
    ("at least 0 and below 1", lambda value: 0 <= value < 1, "optimizer.b? reward.answer_tolerance"),
    ("above 0 and below 1", lambda value: 0 < value < 1, "data.rl_share harvest.max_prefix_share"),
    ("from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32, "seed rl.seed"),
    ("0 for none, or 1 or more", lambda value: value == 0 or 1 <= value < math.inf, "rl.correction_cap"),
    ("2 or more, as a lone response has no advantage", lambda value: value >= 2, "rl.group_size"),
    ("other than 1, with which all groups tie", lambda value: value != 1, "rl.top_k"),
    ("above 0, or -1 for the remaining devices", lambda value: value > 0 or value == -1, "mesh.*"),
    ("set", bool, "model.source data.test"),
    ("auto, float32 or bfloat16", lambda value: value in ("auto", "float32", "bfloat16"), "model.dtype"),
    _one_of(("auto", "flash", "splash", "cudnn", "xla"), "model.attention"),
    _one_of(("auto", "pallas", "xla"), "sampler.kernel"),
    (
        "a tuple of different texts",
        lambda value: len({t for t in value if isinstance(t, str)}) == len(value),
        "lora.tokens",
    ),
    ("constant or cosine", lambda value: value in ("constant", "cosine"), "*.schedule"),
    _one_of(SELECTORS, "harvest.selector"),
    _one_of(METHODS, "rl.method"),
    _one_of(("frozen", "refresh", "online"), "rl.prefixes"),
    _one_of(NORMALIZERS, "rl.normalizer"),
    ("a tuple of steps, from 1", lambda value: all(isinstance(n, int) and n > 0 for n in value), "*.profile_steps"),
    (
        "a tuple of multiples of 64",
        lambda value: (
            bool(value) and all(isinstance(length, int) and length > 0 and not length % 64 for length in value)
        ),
        "train.row_lengths",
    ),
]
_OPTIONAL = (
    "*.steps data.limit.* *_characters prompt.instruction rl.seed rl.max_tokens rl.fork_samples "
    "sampler.slots sampler.pages sampler.tensor sampler.kept_tokens"
)
_HARMLESS = (
    "mesh.* sampler.* train.tokens_per_device train.remat sandbox.workers *isolation *.save_every *_trees eval.* "
    "hosts.* model.attention wandb.* *.profile_steps"
)
# The first stage that a key bears on. Any other key bears on all of them.
_FIRST_STAGE = {
    "harvest": "harvest.* data.mix.rl rl.seed rl.temperature rl.top_k rl.top_p",
    "rl": "rl.*",
    "sft": "sft.* optimizer.* train.* data.*sft data.*rl* data.*validation data.theorems data.*trace* data.prepared",
}


def check(config: ConfigDict, with_data: bool = True) -> None:
    """Raises a ConfigError that lists every impossible value. Some commands need no data."""
    values = flatten(config)
    faults = [f"{key} must be set" for key, value in values.items() if value is None and not _matches(key, _OPTIONAL)]
    faults += [
        f"{key} must be {wanted}, not {value!r}"
        for wanted, holds, patterns in _RULES
        for key, value in values.items()
        if value is not None and _matches(key, patterns) and not holds(value)
    ]
    if faults := faults or _conflicts(config) + _data_faults(config) * with_data:
        raise ConfigError("\n".join(faults))


def check_resume(saved: ConfigDict, config: ConfigDict, begun: Mapping[str, int]) -> None:
    """Refuses to change what a begun stage rests on, but for the latest one's length. `begun` has each one's step."""
    latest = max(map(STAGES.index, begun), default=-1)
    faults = []
    for (key, old), new in zip(flatten(saved).items(), flatten(config).values(), strict=True):
        stage = _stage_of(key)
        floor = {"steps": begun.get(STAGES[stage]), "epochs": old}.get(key.rpartition(".")[2])
        floor = old if key == "rl.max_tokens" else floor
        longer = stage == latest and None not in (floor, new) and new > floor
        unused = key.startswith("data.mix.") and not config.data.prepared
        if new != old and stage <= latest and not (longer or unused or _matches(key, _HARMLESS)):
            faults.append(f"{key} was {old!r} and is now {new!r}")
    if faults:
        raise ConfigError(f"This run began with another config: {'; '.join(faults)}. Use a new --workdir.")


def resting_on(config: ConfigDict, stage: str) -> dict[str, Any]:
    """The values on which the results of `stage` rest."""
    values = flatten(config).items()
    return {
        key: value for key, value in values if _stage_of(key) <= STAGES.index(stage) and not _matches(key, _HARMLESS)
    }


def reward_weights(config: ConfigDict) -> RewardWeights:
    return RewardWeights(**{key: value for key, value in config.reward.items() if key != "function"})


def _conflicts(config: ConfigDict) -> list[str]:
    faults = []
    needed, longest = config.prompt.max_tokens + config.response.max_tokens, max(config.train.row_lengths)
    if needed > longest:
        faults.append(f"prompt.max_tokens + response.max_tokens is {needed}, but train.row_lengths ends at {longest}")
    if config.model.max_image_tokens >= config.prompt.max_tokens:
        faults.append("model.max_image_tokens must be below prompt.max_tokens, to leave room for the question")
    faults += _method_conflicts(config.rl)
    try:
        reward_weights(config)
    except ValueError as error:
        faults.append(f"reward.{error}")
    return faults


def _method_conflicts(rl: ConfigDict) -> list[str]:
    conflicts = {
        "rl.prefixes=online forks a step's own responses, so rl.batch_size and rl.prefix_share must leave room for "
        "both prompts and forks": is_online(rl)
        and (rl.prefix_share == 1 or prompts(rl, rl.batch_size) == rl.batch_size),
        f"rl.prefixes={rl.prefixes} needs rl.method=grpo: {rl.method} makes its own forks": rl.method != "grpo"
        and rl.prefixes != "frozen",
        "rl.resample_rounds needs rl.method=grpo": rl.resample_rounds and rl.method != "grpo",
        "rl.max_tokens needs rl.schedule=constant, as a cosine must know its last step": rl.max_tokens
        and rl.schedule != "constant",
    }
    return [message for message, holds in conflicts.items() if holds]


def _data_faults(config: ConfigDict) -> list[str]:
    from cegrpo.data import mixes

    data = config.data
    if faults := mixes.check(data):
        return faults
    mixed = {name for name in data.mix if mixes.entries(data, name)}
    if not data.root and any("{root}" in str(source) for name, source in data.items() if name not in mixed):
        faults.append("data.root must name the folder of the data: pass --config.data.root=FOLDER")
    if not (data.sft or "sft" in mixed) and (config.sft.steps != 0 or not (data.rl or "rl" in mixed)):
        faults.append("data.sft must be set, unless sft.steps is 0 and data.rl is set")
    return faults


def _stage_of(key: str) -> int:
    return STAGES.index(next((stage for stage, keys in _FIRST_STAGE.items() if _matches(key, keys)), "base"))


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns.split())
