"""The chat-completions format: an image on its way out, and a reply on its way in."""

import base64
import dataclasses
import email.utils
import hashlib
import io
import json
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cegrpo.data.images import open_image
from cegrpo.runtime.errors import DataError

MAX_IMAGE_SIDE = 1536


@dataclasses.dataclass(frozen=True)
class Reply:
    """What a model said.

    Attributes:
        text: May be empty. It is when there is a refusal.
        truncated: The model ran into its limit of tokens.
        input_tokens: As the server counted them when it answered, or 0 if it did not.
        output_tokens: Likewise, with hidden reasoning.
        refusal: Why the server would not answer this request, such as its length or a content filter.
        cached: It came from the cache, and cost nothing this time.
    """

    text: str
    truncated: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    refusal: str | None = None
    cached: bool = False


def image_digest(image: Path | bytes) -> str:
    """The SHA-256 of an image's file, or a DataError."""
    try:
        with io.BytesIO(image) if isinstance(image, bytes) else image.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"cannot read image {image!s}: {error.strerror}") from None


def image_part(source: Path | bytes) -> dict[str, Any]:
    """The image as a person sees it, as a PNG. Servers differ on EXIF, and many show transparency as black."""
    image = ImageOps.exif_transpose(open_image(source))
    if image.mode.startswith("I") and (image.mode != "I" or np.asarray(image).max() > 255):  # Pillow would clip.
        grey = np.asarray(image)
        grey = np.where(grey == image.info.get("transparency", -1), 255, grey >> 8)
        image = Image.fromarray(grey.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    image.save(file := io.BytesIO(), "PNG", icc_profile=None)
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def read_reply(body: str) -> Reply | None:
    """The reply in a response's body, or None if there is none and asking again may bring one."""
    try:
        completion = json.loads(body)
        [choice] = completion["choices"] or [{}]
        message, finish = choice.get("message") or {}, str(choice.get("finish_reason"))
        text = (message.get("content") or "").encode(errors="replace").decode()  # JSON can spell half a character.
        usage = completion.get("usage") or {}
        read, written, total = (int(usage.get(f"{name}_tokens") or 0) for name in ("prompt", "completion", "total"))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    if finish in ("error", "abort", "insufficient_system_resource"):
        return None
    refusal = None
    if finish.startswith("content_filter"):
        refusal = "stopped by a content filter"
    elif message.get("refusal"):
        refusal = "the model declined"
    # Some servers count hidden reasoning in the total only.
    return Reply("" if refusal else text, finish == "length", read, max(written, total - read), refusal)


def time_asked(retry_after: str, body: str) -> float:
    """The seconds that a server asks for: in Retry-After, as a number or a date, or in the body as Gemini does."""
    if found := re.fullmatch(r"(\d+\.?\d*)", retry_after) or re.search(r'"retryDelay":\s*"(\d+\.?\d*)s"', body):
        return float(found[1])
    try:
        return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
