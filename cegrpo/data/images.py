"""Opens image files."""

import io
from pathlib import Path

from PIL import Image

from cegrpo.runtime.errors import DataError

MAX_PIXELS = 64_000_000
MAX_IMAGE_BYTES = 1 << 28  # Of one image in an archive, which is unpacked into memory.
# Not everything Pillow knows: it hands some formats to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def open_image(image: Path | bytes) -> Image.Image:
    """Decodes a whole image, keeping its mode and EXIF. Rotation and transparency are the model's processor's job.

    Raises:
        DataError: It is missing, corrupt, animated, not in one of `FORMATS`, or over `MAX_PIXELS`.
    """
    name = "the image" if isinstance(image, bytes) else f"image {image}"
    try:
        with io.BytesIO(image) if isinstance(image, bytes) else image.open("rb") as file:
            opened = Image.open(file, formats=FORMATS)
            if opened.width * opened.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            # A camera's JPEG, which Pillow calls MPO, has a preview or a depth map as its second frame.
            if opened.format != "MPO" and getattr(opened, "is_animated", False):
                raise DataError(f"{name} is animated or has several pages")
            opened.load()
            opened.getexif()  # TIFF reads it from the file, which is about to close.
            return opened
    except DataError:
        raise
    except FileNotFoundError:
        raise DataError(f"{name} does not exist") from None
    except Image.DecompressionBombError:
        raise DataError(f"{name} is over the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise DataError(f"{name} is corrupt or is not one of {', '.join(FORMATS)}") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's decoders raise all three.
        raise DataError(f"{name} is corrupt or unreadable: {error}") from error
