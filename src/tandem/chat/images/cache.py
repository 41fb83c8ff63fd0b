"""Caches decoded images, because a chat sends all of its images again with every turn."""

import hashlib
import sys
import threading
from contextlib import ExitStack

from tandem.chat.images.decode import ImageFile, LoadedImage, decode_image, open_image
from tandem.chat.images.fetch import fetching_bytes
from tandem.chat.lru import BoundedCache
from tandem.chat.memory_budget import NO_CHARGE, Charge
from tandem.chat.tokenizer import TooManyTokens
from tandem.contracts.model_config import VisionConfig
from tandem.settings import ServerSettings

IMAGE_CACHE_BYTES = 256 << 20
_PURPOSE = "its images"


class ImageCache:
    """Loads the images of requests, and keeps the most recent ones. `queries` and `hits` feed /metrics."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self.images: BoundedCache[tuple[bytes, VisionConfig], LoadedImage] = BoundedCache(IMAGE_CACHE_BYTES)
        self._counting = threading.Lock()
        self.queries = 0
        self.hits = 0

    def load(
        self, urls: list[str], vision: VisionConfig, limit: int, with_pixels: bool = True, charge: Charge = NO_CHARGE
    ) -> list[LoadedImage]:
        """Return the image at each URL. Without `with_pixels`, only the images' token counts are valid.

        All headers are read first. So images that exceed `limit` tokens, or the memory budget, are never decoded.
        """
        images = self._load(urls, vision, limit, with_pixels, charge)
        # The request keeps the pixels even if the cache evicts them. A repeated image is held once.
        charge.add(sum({id(image): len(image.pixels) for image in images}.values()), _PURPOSE)
        return images

    def check(self, url: str, vision: VisionConfig, charge: Charge) -> None:
        """Raise the error that `load` would raise for this image, if any. The request does not keep the image."""
        self._load([url], vision, sys.maxsize, with_pixels=True, charge=charge)

    def _load(
        self, urls: list[str], vision: VisionConfig, limit: int, with_pixels: bool, charge: Charge
    ) -> list[LoadedImage]:
        digests = [_digest(url) for url in urls]
        found: dict[bytes, LoadedImage | ImageFile] = {}
        tokens = 0
        with ExitStack() as borrowed:
            for url, digest in zip(urls, digests, strict=True):
                self._count_query(hit=digest in found or self.images.get((digest, vision)) is not None)
                if digest not in found:
                    image = found[digest] = self._cached_or_opened(url, digest, vision, charge)
                    size = len(image.content) if isinstance(image, ImageFile) else len(image.pixels)
                    borrowed.enter_context(charge.borrow(size, _PURPOSE))
                tokens += found[digest].tokens
                if tokens > limit:
                    raise TooManyTokens(tokens)

            files = {digest: file for digest, file in found.items() if isinstance(file, ImageFile)}
            loaded = {digest: image for digest, image in found.items() if isinstance(image, LoadedImage)}
            if not with_pixels:
                loaded |= {digest: LoadedImage(1, file.tokens, b"", b"") for digest, file in files.items()}
            elif files:
                pixel_bytes = sum(file.pixel_bytes for file in files.values())
                scratch_bytes = max(file.scratch_bytes for file in files.values())
                borrowed.enter_context(charge.borrow(pixel_bytes + scratch_bytes, _PURPOSE))
                url_of = dict(zip(digests, urls, strict=True))
                for digest, file in files.items():
                    decoded = loaded[digest] = decode_image(file, vision, self._settings)
                    if url_of[digest].startswith("data:"):  # The file behind any other URL can change.
                        self.images.put((digest, vision), decoded, len(decoded.pixels))
        return [loaded[digest] for digest in digests]

    def _cached_or_opened(
        self, url: str, digest: bytes, vision: VisionConfig, charge: Charge
    ) -> LoadedImage | ImageFile:
        if cached := self.images.get((digest, vision)):
            return cached
        with charge.borrow(fetching_bytes(url), _PURPOSE):
            return open_image(url, vision, self._settings)

    def _count_query(self, hit: bool) -> None:
        with self._counting:
            self.queries += 1
            if hit:
                self.hits += 1


def _digest(url: str) -> bytes:
    """Hash a URL, a slice at a time. A data: URL can be tens of megabytes long, and encoding it whole would copy it."""
    digest = hashlib.sha256()
    for start in range(0, len(url), 1 << 20):
        digest.update(url[start : start + (1 << 20)].encode())
    return digest.digest()
