"""Qwen3-VL's prompts: an image's size and patches, and the three position axes. All of it runs on the host."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from flaxvlm.errors import ModelError
from flaxvlm.patches import cut
from flaxvlm.processing import Encoded, to_rgb
from flaxvlm.qwen3vl.config import vision_config
from flaxvlm.qwen3vl.vision import Patches
from flaxvlm.settings import image_settings, stop_ids
from flaxvlm.tokenizer import Tokenizer

MAX_ASPECT_RATIO = 200


class Processor:
    """Makes prompts. `max_image_tokens` replaces the checkpoint's own limit on an image's size."""

    def __init__(self, folder: Path, config: dict[str, Any], max_image_tokens: int | None = None) -> None:
        if max_image_tokens is not None and max_image_tokens < 0:
            raise ModelError(f"max_image_tokens cannot be negative, but is {max_image_tokens}")
        self.folder = folder
        self._vision = vision_config(config)
        self._image_id = config["image_token_id"]
        self._token_side = self._vision.patch_size * self._vision.merge

        self._files, copies = image_settings(folder)
        settings = copies[0]
        self._mean, self._std = (np.array(settings[key], np.float32) for key in ("image_mean", "image_std"))
        # Despite their names, these edges are areas.
        self._max_pixels = settings.get("max_pixels") or settings["size"]["longest_edge"]
        self._min_pixels = settings.get("min_pixels") or settings["size"]["shortest_edge"]
        if max_image_tokens:
            self._max_pixels = max_image_tokens * self._token_side**2
            # An enlarged image's sides round up, so the lower limit must stay well below the upper one.
            self._min_pixels = min(self._min_pixels, max(max_image_tokens // 4, 1) * self._token_side**2)
        limits = {"min_pixels": self._min_pixels, "max_pixels": self._max_pixels}
        for copy in copies:
            copy["size"] = {"shortest_edge": self._min_pixels, "longest_edge": self._max_pixels}
            copy.update({key: value for key, value in limits.items() if key in copy})

        vision_ids = [config[f"{name}_token_id"] for name in ("image", "video", "vision_start", "vision_end")]
        self.tokenizer = Tokenizer(folder, config["text_config"]["vocab_size"], stop_ids(folder), vision_ids)
        self.tokenizer.ban("<|vision_pad|>")  # The config does not give its id.

    def changed_files(self) -> dict[str, Any]:
        return self._files

    def prompt(self, text: str, image: Image.Image | None = None) -> Encoded:
        ids = self.tokenizer.encode_turn(text, has_image=image is not None)
        if image is None:
            return Encoded(ids, positions(len(ids), 0, 0, 0), np.arange(0), None)
        image = to_rgb(image)
        height, width = fit_size(image.height, image.width, self._token_side, self._min_pixels, self._max_pixels)
        rows, columns = height // self._token_side, width // self._token_side
        (start,) = np.flatnonzero(ids == self._image_id).tolist()
        return Encoded(
            ids=np.insert(ids, start, [self._image_id] * (rows * columns - 1)),
            positions=positions(start, rows, columns, len(ids) - start - 1),
            image_at=start + np.arange(rows * columns),
            patches=self._patches(np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))),
        )

    def _patches(self, pixels: Int[np.ndarray, "height width 3"]) -> Patches:
        size, merge, side = self._vision.patch_size, self._vision.merge, self._vision.table_side
        rows, columns = pixels.shape[0] // size, pixels.shape[1] // size
        values, row, column = cut(pixels, size, merge, self._mean, self._std)
        (ys, y_weights), (xs, x_weights) = neighbours(rows, side), neighbours(columns, side)
        return Patches(
            values=np.repeat(values, self._vision.frames, axis=1).reshape(len(row), -1),
            positions=np.stack([row, column], -1),
            table_rows=(ys[row, :, None] * side + xs[column, None]).reshape(-1, 4),
            table_weights=(y_weights[row, :, None] * x_weights[column, None]).reshape(-1, 4),
        )


def fit_size(height: int, width: int, multiple: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
    """The nearest size whose sides are multiples of `multiple` and whose area is within the limits."""
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise ModelError(f"A {width}x{height} image is too thin: the aspect ratio may be {MAX_ASPECT_RATIO} at most")
    sides = [round(side / multiple) for side in (height, width)]
    area = math.prod(sides) * multiple**2
    if area > max_pixels:
        shrink = math.sqrt(height * width / max_pixels)
        sides = [max(1, math.floor(side / shrink / multiple)) for side in (height, width)]
    elif area < min_pixels:
        grow = math.sqrt(min_pixels / (height * width))
        sides = [math.ceil(side * grow / multiple) for side in (height, width)]
    return sides[0] * multiple, sides[1] * multiple


def neighbours(count: int, side: int) -> tuple[Int[np.ndarray, "count 2"], Float[np.ndarray, "count 2"]]:
    """Linear interpolation of a table of `side` entries at `count` points, with the corners aligned."""
    at = np.linspace(0, side - 1, count, dtype=np.float32)
    below = np.floor(at)
    entries = np.stack([below, np.minimum(below + 1, side - 1)], -1).astype(np.int32)
    return entries, np.stack([1 - (at - below), at - below], -1)


def positions(before: int, rows: int, columns: int, after: int) -> Int[np.ndarray, "length 3"]:
    """Time, height and width for `before` text tokens, an image of `rows` x `columns` tokens, and `after` more."""
    image = before + np.indices((1, rows, columns)).reshape(3, -1)
    head, tail = np.arange(before), before + max(rows, columns) + np.arange(after)
    return np.concatenate([np.tile(head, (3, 1)), image, np.tile(tail, (3, 1))], 1).T.astype(np.int32)


def reference_processor(folder: Path) -> Any:
    """transformers' own processor for the same prompts, less its part for videos, which needs torchvision."""
    import transformers

    class StillImages(transformers.Qwen3VLProcessor):
        @classmethod
        def get_attributes(cls) -> list[str]:
            return ["image_processor", "tokenizer"]

        def __init__(self, **parts: Any) -> None:
            transformers.ProcessorMixin.__init__(self, **parts)
            for name in ("image_pad", "video_pad", "vision_start", "vision_end"):
                attribute, token = f"{name.removesuffix('_pad')}_token", f"<|{name}|>"
                setattr(self, attribute, token)
                setattr(self, f"{attribute}_id", parts["tokenizer"].convert_tokens_to_ids(token))

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    return StillImages(image_processor=images, tokenizer=tokenizer, chat_template=tokenizer.chat_template)
