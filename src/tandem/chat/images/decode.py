"""Turns an image's URL into the pixels that the vision tower reads: upright, opaque, RGB, and on its grid."""

import contextlib
import hashlib
import io
import math
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageOps

from tandem.chat.images.fetch import VIDEO_REFUSAL, fetch_image_bytes
from tandem.contracts.model_config import VisionConfig
from tandem.errors import RequestError
from tandem.settings import ServerSettings

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_ASPECT_RATIO = 200


@dataclass(frozen=True)
class LoadedImage:
    rows: int
    columns: int
    """In tokens."""
    digest: bytes
    pixels: bytes = field(repr=False)


def load_image(url: str, vision: VisionConfig, settings: ServerSettings) -> LoadedImage:
    """Blocks, so run it in a thread. Raises RequestError."""
    image = _decode(fetch_image_bytes(url, settings), settings.max_image_pixels)
    rows, columns = token_grid(image.height, image.width, vision)
    side = vision.patch_size * vision.merge_size
    pixels = image.resize((columns * side, rows * side), Image.Resampling.BICUBIC).tobytes()
    digest = hashlib.sha256(f"{rows}x{columns}:".encode())
    digest.update(pixels)
    return LoadedImage(rows, columns, digest.digest(), pixels)


def token_grid(height: int, width: int, vision: VisionConfig) -> tuple[int, int]:
    """The rows and columns of tokens nearest to the image's shape, within the model's bounds on area."""
    side = vision.patch_size * vision.merge_size
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 > vision.max_pixels:
        shrink = math.sqrt(height * width / vision.max_pixels)
        return max(math.floor(height / shrink / side), 1), max(math.floor(width / shrink / side), 1)
    if rows * columns * side**2 < vision.min_pixels:
        grow = math.sqrt(vision.min_pixels / (height * width))
        return math.ceil(height * grow / side), math.ceil(width * grow / side)
    return rows, columns


def _decode(content: bytes, max_pixels: int) -> Image.Image:
    too_large = f"An image may have at most {max_pixels:,} pixels. Scale it down."
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:  # Reads the header only.
            if image.width * image.height > max_pixels:
                raise RequestError(f"The image is {image.width} x {image.height}. {too_large}")
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise RequestError(
                    f"The image is {image.width} x {image.height}. "
                    f"One side may be at most {MAX_ASPECT_RATIO} times the other; crop or pad it."
                )
            image.load()
            with contextlib.suppress(Exception):  # Viewers show an image with damaged EXIF data as it is stored.
                ImageOps.exif_transpose(image, in_place=True)
            return _as_seen(image)
    except RequestError:
        raise
    except Image.DecompressionBombError as error:
        raise RequestError(too_large) from error
    except Image.UnidentifiedImageError as error:
        message = f"The image is not a PNG, JPEG, WebP or GIF file. Convert it to one of those. {VIDEO_REFUSAL}"
        raise RequestError(message) from error
    except Exception as error:  # Decoders report damage with errors of many types.
        raise RequestError(f"The image's file is damaged or cut off ({error}).") from error


def _as_seen(image: Image.Image) -> Image.Image:
    """RGB, over a white page."""
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale.
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):  # A damaged profile leaves the plain conversion.
            screen = ImageCms.createProfile("sRGB")
            if converted := ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB"):
                return converted
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page
