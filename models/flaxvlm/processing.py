"""What a family's processor gives, and the processing that families share."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from jaxtyping import Int
from PIL import Image, ImageOps

from flaxvlm.errors import ModelError
from flaxvlm.tokenizer import Tokenizer

_THINNEST = 200  # The longer side over the shorter.
_MAX_PADDED_PIXELS = 64_000_000


@dataclasses.dataclass(frozen=True, eq=False)
class Encoded:
    """A user's turn, ready for the model. Positions fall behind token indices after an image.

    Attributes:
        image_at: The indices of the image's tokens.
        patches: The tower's input, a tuple of arrays with a row for each patch; None without an image.
    """

    ids: Int[np.ndarray, " length"]
    positions: Int[np.ndarray, "length axes"]
    image_at: Int[np.ndarray, " image_tokens"]
    patches: Any


class Processor(Protocol):
    """A family's way from text and an image to a prompt."""

    folder: Path
    tokenizer: Tokenizer

    def prompt(self, text: str, image: Image.Image | None = None) -> Encoded: ...

    def changed_files(self) -> dict[str, Any]:
        """The JSON files of `folder` that an export must rewrite to process images as this object does."""


def to_rgb(image: Image.Image) -> Image.Image:
    """The image as a person sees it: upright, in 8-bit RGB, and on white where it is transparent or a sliver."""
    if _is_animated(image):
        raise ModelError("Video and animated images are not supported: pass one still image")
    image = ImageOps.exif_transpose(image)
    has_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255)
    if has_16_bits:  # Pillow would clip at 255.
        grey = np.asarray(image)
        grey = np.where(grey == image.info.get("transparency", -1), 255, grey >> 8)
        image = Image.fromarray(grey.clip(0, 255).astype(np.uint8))
    if image.mode == "F" and np.nanmax(np.asarray(image)) <= 1:  # Viewers show such floats from black to white.
        image = image.point(lambda grey: grey * 255 + 0.5)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return _padded(image.convert("RGB"))


def _padded(image: Image.Image) -> Image.Image:
    """Processors refuse a sliver, and stretching it would change its angles."""
    width, height = (max(side, math.ceil(max(image.size) / _THINNEST)) for side in image.size)
    if (width, height) == image.size or width * height > _MAX_PADDED_PIXELS:
        return image
    page = Image.new("RGB", (width, height), "white")
    page.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
    return page


def _is_animated(image: Image.Image) -> bool:
    try:
        return getattr(image, "is_animated", False) and image.format != "MPO"  # MPO is a photo with its preview.
    except ValueError:  # A GIF looks for more frames in its file. Once that is closed, the loaded frame is all it has.
        return False
