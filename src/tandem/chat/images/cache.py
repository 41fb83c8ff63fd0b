"""Remembers decoded images, since a chat sends all of its images again with every turn."""

import hashlib
import sys
import threading
from contextlib import ExitStack

from tandem.chat.images.decode import ImageFile, LoadedImage, decode_image, open_image
from tandem.chat.images.fetch import PURPOSE
from tandem.chat.lru import BoundedCache
from tandem.chat.memory_budget import reserve, scratch
from tandem.chat.tokenizer import TooManyTokens
from tandem.contracts.model_config import VisionConfig
from tandem.settings import ServerSettings

IMAGE_CACHE_BYTES = 256 << 20


class ImageCache:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self.images: BoundedCache[tuple[bytes, VisionConfig], LoadedImage] = BoundedCache(IMAGE_CACHE_BYTES)
        self._counting = threading.Lock()
        self.queries = 0
        self.hits = 0

    def load(self, urls: list[str], vision: VisionConfig, limit: int, with_pixels: bool = True) -> list[LoadedImage]:
        """Reads every header first, so that what fits neither `limit` tokens nor the memory is never decoded."""
        images = self._load(urls, vision, limit, with_pixels)
        # The request holds them even after the cache lets go.
        reserve(sum({id(image): len(image.pixels) for image in images}.values()), PURPOSE)
        return images

    def check(self, url: str, vision: VisionConfig) -> None:
        """Raises what `load` would for this image's file, and keeps no memory."""
        self._load([url], vision, sys.maxsize, with_pixels=True)

    def _load(self, urls: list[str], vision: VisionConfig, limit: int, with_pixels: bool) -> list[LoadedImage]:
        digests = [_digest(url) for url in urls]
        url_of = dict(zip(digests, urls, strict=True))
        with ExitStack() as contents:
            found = self._open(urls, digests, vision, limit, contents)
            files = {digest: file for digest, file in found.items() if isinstance(file, ImageFile)}
            loaded = {digest: image for digest, image in found.items() if isinstance(image, LoadedImage)}
            if not with_pixels:
                loaded |= {digest: LoadedImage(1, file.tokens, b"", b"") for digest, file in files.items()}
            elif files:
                size = sum(file.pixel_bytes for file in files.values())
                contents.enter_context(scratch(size + max(file.scratch_bytes for file in files.values()), PURPOSE))
                for digest, file in files.items():
                    image = loaded[digest] = decode_image(file, vision, self._settings)
                    if url_of[digest].startswith("data:"):  # what a link or a path holds can change
                        self.images.put((digest, vision), image, len(image.pixels))
        return [loaded[digest] for digest in digests]

    def _open(
        self, urls: list[str], digests: list[bytes], vision: VisionConfig, limit: int, contents: ExitStack
    ) -> dict[bytes, LoadedImage | ImageFile]:
        found: dict[bytes, LoadedImage | ImageFile] = {}
        tokens = 0
        for url, digest in zip(urls, digests, strict=True):
            known = found.get(digest) or self.images.get((digest, vision))
            with self._counting:
                self.queries += 1
                self.hits += known is not None
            if known is None:
                known = open_image(url, vision, self._settings)
                contents.enter_context(scratch(len(known.content), PURPOSE))
            elif isinstance(known, LoadedImage) and digest not in found:
                contents.enter_context(scratch(len(known.pixels), PURPOSE))
            found[digest] = known
            if (tokens := tokens + known.tokens) > limit:
                raise TooManyTokens(tokens)
        return found


def _digest(url: str) -> bytes:
    digest = hashlib.sha256()
    for start in range(0, len(url), 1 << 20):
        digest.update(url[start : start + (1 << 20)].encode())
    return digest.digest()
