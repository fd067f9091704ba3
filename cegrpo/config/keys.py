"""Every config key, once. Where the paper has a setting, that is the default. docs/config.md is written from this."""

import dataclasses
from typing import Any, Literal

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from cegrpo.config.bounds import (
    ANY,
    AXIS,
    BELOW_ONE,
    FINITE,
    NOT_NEGATIVE,
    POSITIVE,
    PROPER_SHARE,
    ROW_LENGTHS,
    SEED,
    SET,
    SHARE,
    STEPS,
    TEXTS,
    Bound,
    one_of,
    seam,
)
from cegrpo.credit.advantages import ADVANTAGES
from cegrpo.credit.methods import METHODS
from cegrpo.credit.selectors import SELECTORS
from cegrpo.credit.weights import NORMALIZERS
from cegrpo.tasks.rewards import REWARDS
from cegrpo.tasks.scorer import TASKS
from cegrpo.tasks.weights import RewardWeights

Stage = Literal["base", "sft", "harvest", "rl"]
STAGES: tuple[Stage, ...] = ("base", "sft", "harvest", "rl")  # "base" is the test of the untrained model.


@dataclasses.dataclass(frozen=True)
class Key:
    """One setting.

    Attributes:
        default: A value, or for a key that may be unset and is so by default, its type.
        stage: The first whose results rest on it, after whose start it cannot change. None changes no result.
    """

    name: str
    default: Any
    bound: Bound
    stage: Stage | None
    about: str

    @property
    def optional(self) -> bool:
        return isinstance(self.default, type)


def _training(stage: Stage, epochs: float, rate: float, schedule: str, warmup: float, save_every: int) -> list[Key]:
    """The keys that SFT and RL both have."""
    rows = "traces" if stage == "sft" else "groups"
    return [
        Key(f"{stage}.steps", int, NOT_NEGATIVE, stage, "Unset, `epochs` decides. With 0, the stage is skipped."),
        Key(f"{stage}.epochs", epochs, POSITIVE, stage, "Passes over the stage's data."),
        Key(f"{stage}.batch_size", 64, POSITIVE, stage, f"The {rows} in a step."),
        Key(f"{stage}.learning_rate", rate, POSITIVE, stage, "At its peak."),
        Key(f"{stage}.schedule", schedule, one_of("constant", "cosine"), stage, "Of the rate, after the warm-up."),
        Key(f"{stage}.warmup", warmup, SHARE, stage, "The share of the steps over which the rate rises."),
        Key(f"{stage}.validate_every", 50, POSITIVE, stage, "In steps. The last step always validates."),
        Key(f"{stage}.save_every", save_every, POSITIVE, None, "In steps. The last step always saves."),
        Key(f"{stage}.profile_steps", (), STEPS, None, "Steps to profile for TensorBoard, such as `(5, 6)`."),
    ]


def _reward(name: str, bound: Bound, about: str) -> Key:
    """A number of the built-in reward. `cegrpo.score` uses the same defaults, and so they stand with the reward."""
    return Key(f"reward.{name}", getattr(RewardWeights, name), bound, "base", about)


_GENERAL = [
    Key("seed", 0, SEED, "base", "Of the data's order, the sampler and the selector."),
    Key("task", "", seam(*TASKS), "base", "What to train for. Empty is geometry."),
    Key("eval.blank_control", False, ANY, None, "Also test the RL model with every image blanked."),
    Key("accept", "", ANY, None, "The changed inputs to go on with, as the refusal names them."),
    Key("wandb.project", "", ANY, None, "Also log to this Weights & Biases project."),
]
_MODEL = [
    Key("model.source", "Qwen/Qwen3-VL-8B-Instruct", SET, "base", "A folder, a hub id, another run, or `playground`."),
    Key(
        "model.dtype",
        "auto",
        one_of("auto", "float32", "bfloat16"),
        "base",
        "Of computation. `auto` is bfloat16 where the device has it. Float32 takes the highest matmul precision.",
    ),
    Key(
        "model.attention",
        "auto",
        one_of("auto", "flash", "splash", "cudnn", "xla"),
        None,
        "The kernel for whole sequences. `auto` is `splash` on a TPU, and `xla` elsewhere.",
    ),
    Key("model.max_image_tokens", 1024, POSITIVE, "base", "Larger images are scaled down, in the export too."),
    Key("lora.rank", 0, NOT_NEGATIVE, "base", "0 trains all weights but the vision tower's."),
    Key("lora.alpha", 32.0, POSITIVE, "base", "An adapter's scale is `alpha / rank`."),
    Key("lora.tokens", tuple, TEXTS, "base", "Whose embeddings train beside the adapters. Unset, the task's tags."),
    Key(
        "prompt.instruction",
        str,
        ANY,
        "base",
        "Follows the question. Unset, it is the task's; for geometry, the model's `cegrpo.json` comes first.",
    ),
    Key("prompt.system", str, ANY, "base", "The system prompt of problems that have none of their own."),
    Key("prompt.max_tokens", 8192, POSITIVE, "base", "A longer prompt is skipped, never cut. In a test it is wrong."),
    Key(
        "prompt.max_image_tokens",
        int,
        POSITIVE,
        "base",
        "Of a prompt's images together, which are scaled down to fit. Unset, `model.max_image_tokens`.",
    ),
    Key("response.max_tokens", 8192, POSITIVE, "base", "A prefix counts towards it."),
]
_DATA = [
    Key("data.root", "", ANY, "base", "Replaces `{root}` in the keys below."),
    Key("data.sft", "{root}/sft.jsonl", ANY, "sft", "The source of problems with traces."),
    Key("data.rl", "{root}/rl.jsonl", ANY, "sft", "The source of RL's problems. Empty, see `data.rl_share`."),
    Key("data.validation", "{root}/validation.jsonl", ANY, "sft", "Picks the best weights. Empty, the last are."),
    Key("data.test", "{root}/test.jsonl", SET, "base", "Tested on after each stage."),
    Key("data.prepared", "", ANY, "sft", "The folder of prepared data sets, local or `gs://`."),
    Key("data.mix.sft", (), ANY, "sft", 'Such as `("a=100", "b=50")`. With `data.prepared`, it replaces `data.sft`.'),
    Key("data.mix.rl", (), ANY, "harvest", "The same for `data.rl`."),
    Key("data.rl_share", 0.25, PROPER_SHARE, "sft", "With `data.rl` empty, so much of `data.sft` is held out for RL."),
    Key("data.limit.sft", int, POSITIVE, "sft", "Use only the first so many rows."),
    Key("data.limit.rl", int, POSITIVE, "sft", "Likewise."),
    Key("data.limit.validation", int, POSITIVE, "sft", "Likewise."),
    Key("data.limit.test", int, POSITIVE, "base", "Likewise."),
    Key("data.theorems", "", ANY, "sft", "FormalGeo7K's records, for Geometry3K's warm-up traces."),
    Key("data.filter_traces", True, ANY, "sft", "Keep only the SFT traces that pass the trace filter."),
    Key("data.max_trace_characters", int, POSITIVE, "sft", "Leave longer traces out of SFT."),
    Key("data.max_skipped_share", 0.5, SHARE, None, "A stage that cannot use more than this of its rows refuses."),
]
_DEVICES = [
    Key("mesh.data", 1, AXIS, None, "Copies of the weights in training, within a slice."),
    Key("mesh.fsdp", -1, AXIS, None, "Devices that share one copy, and each train on rows of their own."),
    Key("mesh.tensor", 1, AXIS, None, "Devices that share one row. On a pod, it must divide a host's."),
    Key("hosts.timeout_seconds", 1800.0, POSITIVE, None, "The longest wait for another host, or for one program."),
    Key(
        "train.row_lengths",
        (2048, 4096, 8192, 16384),
        ROW_LENGTHS,
        "sft",
        "A step takes the one that pads least. The longest must hold a prompt and a response.",
    ),
    Key("train.tokens_per_device", 4096, POSITIVE, None, "In a micro-batch, which has at least a row on each device."),
    Key("train.remat", True, ANY, None, "Recompute layers in the backward pass."),
    Key("sampler.slots", int, POSITIVE, None, "Branches decoded at once, for each host. Unset, an RL step's."),
    Key("sampler.pages", int, POSITIVE, None, "Of each replica's cache. Unset, what the slots can fill and fits."),
    Key("sampler.tensor", int, POSITIVE, None, "The devices of a replica. Unset, up to 8 that divide the KV heads."),
    Key("sampler.chunk", 64, POSITIVE, None, "The most passes between refills of the slots."),
    Key("sampler.prefill_tokens", 4096, POSITIVE, None, "Trunk tokens in one prefill of a replica."),
    Key("sampler.kept_tokens", int, POSITIVE, None, "The most cache that a replica keeps for forks. Unset, all."),
    Key(
        "sampler.draft_tokens",
        3,
        Bound("from 0 to 15", lambda value: 0 <= value <= 15),
        None,
        "Guessed tokens that a pass checks for each branch.",
    ),
    Key(
        "sampler.kernel", "auto", one_of("auto", "pallas", "xla"), None, "Reads the cache. `auto` is `pallas` on a TPU."
    ),
    Key("sandbox.workers", 0, NOT_NEGATIVE, None, "0 is one for each CPU, up to 32, as memory and open files allow."),
    Key("sandbox.cpu_seconds", 2.0, POSITIVE, "base", "For one response's code."),
    Key("sandbox.memory_mb", 512, POSITIVE, "base", "For one response's code."),
    Key("sandbox.require_isolation", True, ANY, None, "Refuse to run code where the kernel cannot confine it."),
]
_REWARD = [
    Key("reward.function", "", seam(*REWARDS), "base", "Ours, verl's or EasyR1's. Empty, the task's reward stands."),
    _reward("invalid", FINITE, "The whole reward of a response whose structure is invalid."),
    _reward("correct", NOT_NEGATIVE, "For a right answer."),
    _reward("action", NOT_NEGATIVE, "Times the share of valid actions."),
    _reward("floor", FINITE, "The least that a valid response gets."),
    _reward("ceiling", FINITE, "The most."),
    _reward("answer_tolerance", BELOW_ONE, "Relative to the reference. Two whole numbers must be equal."),
    _reward("duplicate", NOT_NEGATIVE, "The penalty for each repeated action."),
    _reward("duplicate_max", NOT_NEGATIVE, "The most of those penalties together."),
    _reward("repetition_max", NOT_NEGATIVE, "The penalty when every n-gram is a repeat."),
    _reward("repetition_ngram", POSITIVE, "The length of those n-grams."),
    _reward("repetition_threshold", BELOW_ONE, "The share of repeats from which that penalty rises."),
    _reward("leak", NOT_NEGATIVE, "The penalty for stating the answer too early."),
]
_OPTIMIZER = [
    Key("optimizer.function", "adamw", seam("adamw"), "sft", "From a learning rate to an optax transformation."),
    Key("optimizer.b1", 0.9, BELOW_ONE, "sft", "AdamW's. Each stage starts with new moments."),
    Key("optimizer.b2", 0.999, BELOW_ONE, "sft", "AdamW's."),
    Key("optimizer.epsilon", 1e-8, POSITIVE, "sft", "AdamW's."),
    Key("optimizer.weight_decay", 0.0, NOT_NEGATIVE, "sft", "AdamW's. Norms and biases do not decay."),
    Key("optimizer.max_grad_norm", 1.0, POSITIVE, "sft", "The gradient is clipped to this, for any optimizer."),
]
_SFT = _training("sft", epochs=3.0, rate=1e-5, schedule="cosine", warmup=0.03, save_every=50)
_HARVEST = [
    Key("harvest.problems", 2000, POSITIVE, "harvest", "Drawn from RL's problems, and sampled as in RL."),
    Key("harvest.responses", 2, POSITIVE, "harvest", "To each problem."),
    Key("harvest.selector", "paper", seam(*SELECTORS), "harvest", "Which event to fork at."),
    Key("harvest.margin", 1.0, NOT_NEGATIVE, "harvest", "For `paper`: by which a later think must win."),
    Key("harvest.explore", 0.15, SHARE, "harvest", "For `paper`: the chance that a choice is made at random."),
    Key("harvest.entropy_top_k", 20, NOT_NEGATIVE, "harvest", "A token's entropy sums over so many. 0 is all."),
    Key(
        "harvest.max_prefix_share", 0.75, PROPER_SHARE, "harvest", "Of `response.max_tokens`. Longer ones are dropped."
    ),
]
_RL = [
    *_training("rl", epochs=1.0, rate=1e-6, schedule="constant", warmup=0.0, save_every=10),
    Key("rl.seed", int, SEED, "harvest", "Stands for `seed` from the harvest on, so that seeds share an SFT model."),
    Key("rl.max_tokens", int, POSITIVE, "rl", "A budget of generated tokens, the harvest's included."),
    Key("rl.method", "grpo", seam(*METHODS), "rl", "How groups are grown and credited. `grpo` is also CE-GRPO."),
    Key("rl.advantage", "grpo", seam(*ADVANTAGES), "rl", "From one group's rewards to its advantages."),
    Key("rl.loss", "clip", seam("clip", "gspo", "cispo"), "rl", "The built-in ones differ from the second update on."),
    Key(
        "rl.group_size",
        4,
        Bound("2 or more, as a lone response has no advantage", lambda value: value >= 2),
        "rl",
        "G, the branches of a group.",
    ),
    Key("rl.fork_samples", int, POSITIVE, "rl", "Branches at each of a method's own forks. Unset, its usual number."),
    Key(
        "rl.prefixes", "frozen", one_of("frozen", "refresh", "online"), "rl", "Harvested once, again, or in each step."
    ),
    Key("rl.refresh_every", 50, POSITIVE, "rl", "Steps between the harvests of `refresh`."),
    Key("rl.prefix_share", 0.5, SHARE, "rl", "Of the groups. 0 is trajectory GRPO, and 1 is a pool's prefixes alone."),
    Key("rl.prefix_weight", 1.0, SHARE, "rl", "For `tree` and `grpo`: of the tokens before a response's first think."),
    Key("rl.max_prefix_repeats", 4, POSITIVE, "rl", "Uses of a harvested prefix in an epoch."),
    Key("rl.temperature", 0.6, POSITIVE, "harvest", "The model's own generation settings are not used."),
    Key(
        "rl.top_k",
        0,
        Bound("0 for all, or above 1, with which all groups tie", lambda value: value == 0 or value > 1),
        "harvest",
        "Sample among only so many likeliest tokens.",
    ),
    Key(
        "rl.top_p",
        1.0,
        Bound("above 0 and at most 1", lambda value: 0 < value <= 1),
        "harvest",
        "And then among the fewest that hold this share.",
    ),
    Key("rl.updates_per_batch", 1, POSITIVE, "rl", "Optimizer steps, each on the whole batch."),
    Key("rl.clip_low", 0.2, SHARE, "rl", "The ratio is clipped so far below 1. In a batch's first update it is 1."),
    Key("rl.clip_high", 0.28, NOT_NEGATIVE, "rl", "And so far above."),
    Key("rl.resample_rounds", 0, NOT_NEGATIVE, "rl", "Rounds in which tied groups are replaced, as in DAPO."),
    Key("rl.normalizer", "group", one_of(*NORMALIZERS), "rl", "The paper's, DAPO's, Dr. GRPO's or tree credit's."),
    Key("rl.divide_by_std", True, ANY, "rl", "Whether the `grpo` advantage divides by the rewards' deviation."),
    Key("rl.kl", 0.0, NOT_NEGATIVE, "rl", "The weight of the KL divergence from the policy that RL began with."),
    Key(
        "rl.correction_cap",
        0.0,
        Bound("0 for none, or 1 or more", lambda value: value == 0 or 1 <= value < float("inf")),
        "rl",
        "Weighs each token by the trainer's probability over the sampler's, up to this.",
    ),
    Key("rl.tie_tolerance", 1e-6, NOT_NEGATIVE, "rl", "Rewards this close tie."),
    Key("rl.shuffle_rewards", False, ANY, "rl", "A control: shuffles the rewards among each prompt's branches."),
    Key("rl.patience", 10, POSITIVE, None, "RL stops after so many steps with no update, unless it has learnt."),
    Key("rl.saved_trees", 4, NOT_NEGATIVE, None, "Groups saved at each step for the report."),
]
_OPEN = [
    Key("open.train", (), TEXTS, None, "For `cegrpo open`: the sources of SFT's and RL's problems."),
    Key("open.problems", 20000, POSITIVE, None, "The most that it draws from those. `data.rl_share` are for RL."),
    Key("open.validation", "", ANY, None, "The source that it makes `data.validation` from."),
    Key("open.benchmarks", (), TEXTS, None, "The sources that it evaluates on, and keeps out of training."),
    Key("open.attempts", 4, POSITIVE, None, "The most responses to a problem, until one is fit to train on."),
]

SECTIONS = {
    "General": _GENERAL,
    "Model and prompt": _MODEL,
    "Data": _DATA,
    "Devices": _DEVICES,
    "Reward": _REWARD,
    "Optimizer": _OPTIMIZER,
    "SFT": _SFT,
    "Harvest": _HARVEST,
    "RL": _RL,
    "Open": _OPEN,
}
KEYS = {key.name: key for section in SECTIONS.values() for key in section}


def defaults() -> ConfigDict:
    """A locked config: setting a key that it lacks is an error."""
    nested: dict[str, Any] = {}
    for key in KEYS.values():
        *sections, last = key.name.split(".")
        parent = nested
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[last] = placeholder(key.default) if key.optional else key.default
    return ConfigDict(nested).lock()
