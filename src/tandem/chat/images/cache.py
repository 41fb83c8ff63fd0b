"""Remembers decoded images, since a chat sends all of its images again with every turn."""

import hashlib
import threading

from tandem.chat.images.decode import LoadedImage, load_image
from tandem.chat.lru import BoundedCache
from tandem.contracts.model_config import VisionConfig
from tandem.settings import ServerSettings

IMAGE_CACHE_BYTES = 256 << 20


class ImageCache:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._images: BoundedCache[tuple[bytes, VisionConfig], LoadedImage] = BoundedCache(IMAGE_CACHE_BYTES)
        self._counting = threading.Lock()
        self.queries = 0
        self.hits = 0

    def load(self, url: str, vision: VisionConfig) -> LoadedImage:
        key = (hashlib.sha256(url.encode()).digest(), vision)
        image = self._images.get(key)
        with self._counting:
            self.queries += 1
            self.hits += image is not None
        if image is None:
            image = load_image(url, vision, self._settings)
            if url.startswith("data:"):  # what a link or a path holds can change
                self._images.put(key, image, len(image.pixels))
        return image
