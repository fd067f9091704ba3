"""Refuses impossible values, settings that would do nothing, and changes that a half-done run cannot take."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from cegrpo.config.keys import KEYS, STAGES, Stage, defaults
from cegrpo.config.loading import flatten
from cegrpo.credit.methods import Method, online_prompts
from cegrpo.runtime import seams
from cegrpo.runtime.errors import ConfigError


def check(config: ConfigDict, with_data: bool = True) -> None:
    """Raises a ConfigError that lists every impossible value. It runs none of the user's code."""
    faults = list(_out_of_bounds(config))
    if not faults:
        faults += _conflicts(config)
        if with_data:
            faults += _data_faults(config)
    if faults:
        raise ConfigError("\n".join(faults))


def check_used(config: ConfigDict, method: Method, saved: ConfigDict | None = None) -> None:
    """Refuses a key that is set away from its default where nothing reads it, unless the run was `saved` so."""
    values, usual = flatten(config), flatten(defaults())
    before = flatten(saved) if saved is not None and saved.rl.method == config.rl.method else usual
    faults = {
        key: f"{key}={values[key]} would do nothing, as {reason}: set it to {usual[key]}"
        for key, reason in _ignored(config, method)
        if values[key] not in (usual[key], before[key])
    }
    if faults:
        raise ConfigError("\n".join(faults.values()))


def check_resume(
    saved: ConfigDict, config: ConfigDict, begun: Mapping[str, int], movable: Collection[str] = ()
) -> None:
    """Once a stage has started, the settings that it used cannot change, except to make the latest stage longer.

    Args:
        begun: Each such stage, with the last step that it saved.
        movable: As for `changes`.
    """
    if not begun:
        return
    latest = STAGES[max(STAGES.index(stage) for stage in STAGES if stage in begun)]
    faults = [
        f"{key} was {saved[key]!r} and is now {config[key]!r}"
        for key in changes(saved, config, latest, movable)
        if not _lengthens(key, saved[key], config[key], latest, begun[latest])
    ]
    if faults:
        raise ConfigError(f"This run began with another config: {'; '.join(faults)}. Use a new --workdir.")


def changes(saved: ConfigDict, config: ConfigDict, stage: str, movable: Collection[str] = ()) -> list[str]:
    """The keys that differ, of those on which the results of `stage` rest.

    Args:
        movable: Keys that only say where something lies, as the run knows that by its digest or has not used it.
    """
    free = set(movable)
    if "data.test" in movable:
        free.add("data.limit.test")  # Other rows are tested anew.

    def meaning(key: str, value: Any) -> Any:
        if key.startswith("data.mix.") and not config.data.prepared:
            return None
        if key not in free:
            return value
        if KEYS[key].bound.names_code:
            return seams.without_place(value)
        return bool(value) if key in ("data.rl", "data.validation", "data.prepared") else None

    return [key for key, new in keys_affecting(config, stage).items() if meaning(key, new) != meaning(key, saved[key])]


def keys_affecting(config: ConfigDict, stage: str) -> dict[str, Any]:
    """The values on which the results of `stage` rest."""
    so_far = STAGES[: STAGES.index(stage) + 1]
    return {key: value for key, value in flatten(config).items() if KEYS[key].stage in so_far}


def _lengthens(key: str, old: Any, new: Any, stage: Stage, done: int) -> bool:
    if key == f"{stage}.steps":
        return new is not None and new > done
    return key in (f"{stage}.epochs", f"{stage}.max_tokens") and None not in (old, new) and new > old


def _out_of_bounds(config: ConfigDict) -> Iterator[str]:
    for name, value in flatten(config).items():
        key = KEYS[name]
        if value is None and not key.optional:
            yield f"{name} must be set"
        if value is not None and not key.bound.holds(value):
            yield f"{name} must be {key.bound.text}, not {value!r}"


def _conflicts(config: ConfigDict) -> Iterator[str]:
    rl, reward = config.rl, config.reward
    needed, longest = config.prompt.max_tokens + config.response.max_tokens, max(config.train.row_lengths)
    if needed > longest:
        yield f"prompt.max_tokens + response.max_tokens is {needed}, but train.row_lengths ends at {longest}"
    if config.model.max_image_tokens >= config.prompt.max_tokens:
        yield "model.max_image_tokens must be below prompt.max_tokens, to leave room for the question"
    together = config.prompt.max_image_tokens
    if together and not config.model.max_image_tokens <= together < config.prompt.max_tokens:
        yield "prompt.max_image_tokens must be at least model.max_image_tokens, and below prompt.max_tokens"
    if re.search(r"{{\s*content\b", config.prompt.instruction or ""):
        yield "prompt.instruction is no template: it follows the question, so give only the text after {{ content }}"
    if reward.floor > reward.ceiling:
        yield f"reward.floor ({reward.floor}) must not be above reward.ceiling ({reward.ceiling})"
    if rl.max_tokens and rl.schedule != "constant":
        yield "rl.max_tokens needs rl.schedule=constant, as a cosine must know its last step"
    if rl.prefixes == "online" and rl.prefix_share > 0:
        if rl.method != "grpo":
            yield f"rl.prefixes=online needs rl.method=grpo: {rl.method} would have to make those forks itself"
        elif rl.prefix_share == 1 or online_prompts(rl.batch_size, rl.prefix_share) == rl.batch_size:
            yield (
                "rl.prefixes=online forks a step's own responses, so rl.batch_size and rl.prefix_share must leave "
                "room for both prompts and forks"
            )


def _ignored(config: ConfigDict, method: Method) -> Iterator[tuple[str, str]]:
    """Keys, each with why nothing reads it. Not `harvest.problems`, which presets set for any method."""
    rl, this_method = config.rl, f"rl.method={config.rl.method}"
    if method.online_share and rl.prefixes == "online":
        this_method = "rl.prefixes=online"
    for key in method.ignores:
        yield key, f"{this_method} does not read it"
    if method.normalizer and method.normalizer != rl.normalizer:
        yield "rl.normalizer", f"{this_method} has its own"
    if not method.selects_events:
        reason = f"{this_method} uses no prefixes" if rl.prefix_share else "rl.prefix_share is 0"
        for name in ("selector", "margin", "explore", "entropy_top_k", "max_prefix_share"):
            yield f"harvest.{name}", reason
        yield "rl.prefixes", reason
        if rl.prefix_share:
            yield "rl.prefix_share", reason
    elif config.harvest.selector in ("random", "entropy", "raw_entropy", "structure"):
        for name in ("margin", "explore"):
            yield f"harvest.{name}", f"harvest.selector={config.harvest.selector} does not read it"
    if method.uses_pool and rl.prefix_share == 1:
        yield "rl.prefix_weight", "every prompt has a prefix, which is not trained on"
    if not method.uses_pool:
        yield "harvest.responses", "there is no harvest"
        yield "rl.max_prefix_repeats", "there is no harvest"
    if rl.prefixes != "refresh":
        yield "rl.refresh_every", "rl.prefixes is not refresh"
    if not method.fork_samples:
        yield "rl.fork_samples", f"{this_method} makes no forks of its own"
    if rl.advantage != "grpo":
        yield "rl.divide_by_std", "rl.advantage is not grpo"
    if rl.loss == "cispo":
        yield "rl.clip_low", "cispo caps the ratio only from above"
    if config.optimizer.function != "adamw":
        for name in ("b1", "b2", "epsilon", "weight_decay"):
            yield f"optimizer.{name}", "optimizer.function is not adamw"


def _data_faults(config: ConfigDict) -> list[str]:
    from cegrpo.data import mixtures

    data = config.data
    if faults := mixtures.check(data):
        return faults
    mixed = {name for name in data.mix if mixtures.entries(data, name)}
    if not data.root and any("{root}" in str(source) for name, source in data.items() if name not in mixed):
        faults.append("data.root must name the folder of the data: pass --config.data.root=FOLDER")
    has_sft, has_rl = data.sft or "sft" in mixed, data.rl or "rl" in mixed
    if not has_sft and (config.sft.steps != 0 or not has_rl):
        faults.append("data.sft must be set, unless sft.steps is 0 and data.rl is set")
    return faults
