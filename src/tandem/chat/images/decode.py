"""Turns an image's URL into the pixels that the vision tower reads: upright, opaque, RGB, and on its grid."""

import contextlib
import hashlib
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageOps

from tandem.chat.images.fetch import VIDEO_REFUSAL, fetch_image_bytes
from tandem.contracts.model_config import VisionConfig
from tandem.errors import RequestError
from tandem.settings import ServerSettings

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_ASPECT_RATIO = 200
_STRIP_PIXELS = 1 << 20


@dataclass(frozen=True)
class LoadedImage:
    """A decoded image: RGB pixels, scaled to a whole number of tokens."""

    rows: int
    columns: int
    """The image's height and width are `rows` and `columns` tokens."""
    digest: bytes
    pixels: bytes = field(repr=False)

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class ImageFile:
    """An image's file that is not decoded yet, with the sizes that its header predicts."""

    content: bytes = field(repr=False)
    tokens: int
    pixel_bytes: int
    scratch_bytes: int
    """The memory that decoding needs in addition to `pixel_bytes`."""


def open_image(url: str, vision: VisionConfig, settings: ServerSettings) -> ImageFile:
    """Fetch an image and read its header. The call blocks, and raises RequestError for a file that is refused."""
    content = fetch_image_bytes(url, settings)
    with _opened(content, settings.max_image_pixels) as image:
        rows, columns = token_grid(image.height, image.width, vision)
        area = rows * columns * (vision.patch_size * vision.merge_size) ** 2
        source = image.width * image.height
        # Pillow takes 4 bytes a pixel. WebP's decoder holds two canvases and a copy, and JPEG's may hold 16-bit
        # coefficients for the whole image.
        if image.format == "WEBP":
            decoder = 12
        elif image.info.get("progressive"):
            decoder = 2 * len(image.getbands())
        else:
            decoder = 0
    # Memory peaks in one of three steps: decoding, scaling (which does one side first), or copying the pixels out.
    one_side_scaled = math.isqrt(source * area)
    peak = max(max(4 + decoder, 8) * source, 4 * (source + one_side_scaled + area), 10 * area)
    return ImageFile(content, rows * columns, 3 * area, peak - 3 * area + 16 * min(source, _STRIP_PIXELS))


def decode_image(file: ImageFile, vision: VisionConfig, settings: ServerSettings) -> LoadedImage:
    """Decode an image, and scale it to its token grid."""
    side = vision.patch_size * vision.merge_size
    with _opened(file.content, settings.max_image_pixels) as source:
        image = _upright_rgb(source)
    del source
    rows, columns = token_grid(image.height, image.width, vision)
    image = image.resize((columns * side, rows * side), Image.Resampling.BICUBIC)
    pixels = image.tobytes()
    digest = hashlib.sha256(f"{rows}x{columns}:".encode())
    digest.update(pixels)
    return LoadedImage(rows, columns, digest.digest(), pixels)


def token_grid(height: int, width: int, vision: VisionConfig) -> tuple[int, int]:
    """Return the rows and columns of tokens that best match the image's shape, within the model's bounds on area."""
    side = vision.patch_size * vision.merge_size
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 > vision.max_pixels:
        shrink = math.sqrt(height * width / vision.max_pixels)
        return max(math.floor(height / shrink / side), 1), max(math.floor(width / shrink / side), 1)
    if rows * columns * side**2 < vision.min_pixels:
        grow = math.sqrt(vision.min_pixels / (height * width))
        return math.ceil(height * grow / side), math.ceil(width * grow / side)
    return rows, columns


@contextlib.contextmanager
def _opened(content: bytes, max_pixels: int) -> Iterator[Image.Image]:
    """Open an image and check its size. Any decoding error inside the `with` block becomes a RequestError."""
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
            yield image
    except RequestError:
        raise
    except Image.DecompressionBombError as error:
        raise RequestError(too_large) from error
    except Image.UnidentifiedImageError as error:
        message = f"The image is not a PNG, JPEG, WebP or GIF file. Convert it to one of those. {VIDEO_REFUSAL}"
        raise RequestError(message) from error
    except Exception as error:  # Decoders report damage with errors of many types.
        raise RequestError(f"The image's file is damaged or cut off ({error}).") from error


def _upright_rgb(source: Image.Image) -> Image.Image:
    """Apply the EXIF rotation and convert to RGB. Converting in strips keeps at most two full images in memory."""
    source.load()
    with contextlib.suppress(Exception):  # Viewers show an image with damaged EXIF data as it is stored.
        ImageOps.exif_transpose(source, in_place=True)
    if source.mode == "RGB" and not source.has_transparency_data:
        return source
    image = Image.new("RGB", source.size)
    step = max(_STRIP_PIXELS // source.width, 1)
    for top in range(0, source.height, step):
        strip = source.crop((0, top, source.width, min(top + step, source.height)))
        image.paste(_as_seen(strip), (0, top))
    return image


def _as_seen(image: Image.Image) -> Image.Image:
    """Convert an image to RGB as a viewer would show it, with transparent areas on white."""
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
