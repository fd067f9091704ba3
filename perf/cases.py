"""What is measured. Both sides import this, so it needs nothing but NumPy."""

import dataclasses
import statistics
import zlib
from pathlib import Path

import numpy as np

IMAGE_SIDE, IMAGE_TOKENS = 256, 64
TEMPERATURE = 0.6
# The ids of the benchmark's tokenizer start with these, and every other id N is the word "wN".
SPECIAL = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad")
PUBLISHED = {"SmolVLM": "HuggingFaceTB/SmolVLM-256M-Instruct"}  # Every other model has random weights.


@dataclasses.dataclass(frozen=True)
class Case:
    """`groups` different prompts of `prompt` tokens, each with `branches` responses of `new` tokens.

    Attributes:
        work: sample, update, step, reward, machine for the device's own limits, or weights to write the model.
        peers: Likeliest to be fastest first, since one that is far behind an earlier one runs only once.
        ragged: The responses' lengths are log-normal, with the median `new`.
        slots: Responses decoded at once, or 0 for all.
        rows: In an update, the groups in one of our micro-batches, and `sequences` the responses in one of a peer's.
    """

    name: str
    work: str
    peers: tuple[str, ...] = ()
    target: float | None = None
    model: str = "reference"
    dtype: str = "float32"
    groups: int = 2
    branches: int = 4
    prompt: int = 1024
    new: int = 128
    image: bool = True
    ragged: bool = False
    slots: int = 0
    rows: int = 1
    sequences: int = 4
    remat: bool = False

    @property
    def responses(self) -> int:
        return self.groups * self.branches

    @property
    def batch(self) -> int:
        return self.slots or self.responses

    @property
    def lengths(self) -> list[int]:
        """Of each group's responses."""
        if not self.ragged:
            return [self.new] * self.groups
        normal = [statistics.NormalDist().inv_cdf((rank + 0.5) / self.groups) for rank in range(self.groups)]
        return np.random.default_rng(0).permutation(np.ceil(self.new * np.exp(normal))).astype(int).tolist()


MACHINE = Case("machine", "machine")
_SAMPLERS = ("transformers", "tunix")
TRAINED = Case("trained", "sample", _SAMPLERS, 1.5, model="SmolVLM", prompt=160, new=160, image=False)
BRANCH = Case("branch", "sample", _SAMPLERS, 1.5)
PLAIN = Case("plain", "sample", _SAMPLERS, 1, groups=8, branches=1, prompt=64, new=256, image=False)
RAGGED = dataclasses.replace(
    PLAIN, name="ragged", peers=("continuous", "transformers"), target=2, groups=64, new=32, ragged=True, slots=16
)
UPDATE = Case("update", "update", ("transformers",), 1.7)
CPU = (
    TRAINED,
    BRANCH,
    PLAIN,
    RAGGED,
    UPDATE,
    Case("step", "step", ("trl",), 3),
    Case("reward", "reward", ("interpreters",), 15, groups=8),
)


def on_gpu(case: Case, model: str) -> Case:
    """The same work for a published size of Qwen3-VL, with random weights."""
    case = dataclasses.replace(
        case, name=f"{model}/{case.name}", peers=("transformers",), target=None, model=model, dtype="bfloat16"
    )
    if case.work == "sample":
        return dataclasses.replace(case, new=64)
    # The 8B's weights, its gradient and their float32 sum take 66 GB, which leaves little for activations.
    return dataclasses.replace(case, groups=8, rows=2 if model == "8B" else 4, sequences=8, remat=model == "8B")


def tiny(case: Case) -> Case:
    """The same path at a size that shows only that it works."""
    sizes = {"groups": min(case.groups, 4), "prompt": 128 if case.image else 16, "new": 8, "slots": min(case.slots, 2)}
    model = case.model if case.model in PUBLISHED else "tiny"
    return dataclasses.replace(case, model=model, target=None, **sizes)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Job:
    """A case in a folder. Our side runs first, and leaves the model and the inputs there for the peers.

    Attributes:
        repeats: Timed runs after the warm-up. With 0 there is one run in all, less the time spent compiling.
        stored: The weights are in files. Otherwise each side draws its own on the device.
        to_beat: An earlier peer's seconds. If the first whole run, less compilation, is far slower, it is the last.
    """

    case: Case
    folder: str
    repeats: int = 3
    stored: bool = True
    to_beat: float | None = None

    @property
    def model(self) -> Path:
        return Path(self.folder, self.case.model)

    @property
    def decoder(self) -> Path:
        """The model without its vision tower, as a folder that any library for language models loads."""
        return Path(self.folder, f"{self.case.model}-decoder")

    def file(self, name: str) -> Path:
        return Path(self.folder, f"{self.case.name.replace('/', '-')}-{name}")


_arrivals: dict[str, int] = {}


def half_tied(response: str, problem: str) -> float:
    """A reward on which every second group ties, as long as no problem comes twice."""
    tied = _arrivals.setdefault(problem, len(_arrivals)) % 2
    return 0.0 if tied else zlib.crc32(response.encode()) / 2**32
