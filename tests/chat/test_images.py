import base64
import contextlib
import io
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote_from_bytes

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from tandem.chat.images import decode, fetch
from tandem.chat.images.cache import ImageCache
from tandem.chat.images.decode import token_grid
from tandem.contracts.model_config import VisionConfig
from tandem.errors import RequestError
from tandem.settings import ServerSettings

VISION = VisionConfig(2, 48, 80, 2, 16, 2, 2, 36, 9, 4096, 262144, (0.5,) * 3, (0.5,) * 3)
ORANGE, WHITE, SIZE = (240, 130, 20), (255, 255, 255), (96, 64)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def load(url, **settings):
    return ImageCache(ServerSettings(**settings)).load([url], VISION, 10**6)[0]


def pixels_of(content):
    image = load(data_url(content))
    return np.frombuffer(image.pixels, np.uint8).reshape(image.rows * 32, image.columns * 32, 3)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


PLAIN = Image.new("RGB", SIZE, ORANGE)
PNG = encoded(PLAIN)
DEEP_GREY = Image.fromarray(np.full(SIZE[::-1], 100 * 257, np.uint16))
AS_SEEN = {
    "png": (PNG, ORANGE),
    "jpeg": (encoded(PLAIN, "JPEG"), ORANGE),
    "webp": (encoded(PLAIN, "WEBP", lossless=True), ORANGE),
    "first frame": (encoded(PLAIN, "GIF", save_all=True, append_images=[Image.new("RGB", SIZE)]), ORANGE),
    "palette": (encoded(PLAIN.quantize()), ORANGE),
    "clear palette": (encoded(PLAIN.quantize(), transparency=0), WHITE),
    "clear gif": (encoded(PLAIN.quantize(), "GIF", transparency=0), WHITE),
    "clear colour": (encoded(PLAIN, transparency=ORANGE), WHITE),
    "half clear": (encoded(Image.new("RGBA", SIZE, (255, 0, 0, 128))), (255, 127, 127)),
    "clear grey": (encoded(Image.new("LA", SIZE, (0, 0))), WHITE),
    "grey": (encoded(Image.new("L", SIZE, 100)), (100,) * 3),
    "one bit": (encoded(Image.new("1", SIZE, 1)), WHITE),
    "16-bit": (encoded(DEEP_GREY), (100,) * 3),
    "clear 16-bit": (encoded(DEEP_GREY, transparency=100 * 257), WHITE),
    "cmyk": (encoded(PLAIN.convert("CMYK"), "JPEG"), ORANGE),
    "cmyk with a damaged profile": (encoded(PLAIN.convert("CMYK"), "JPEG", icc_profile=b"junk" * 50), ORANGE),
    "damaged exif": (encoded(PLAIN, exif=b"Exif\0\0junk"), ORANGE),
}


@pytest.mark.parametrize("kind", AS_SEEN)
def test_images_are_read_as_a_person_sees_them(kind):
    content, colour = AS_SEEN[kind]
    pixels = pixels_of(content)
    assert pixels.shape == (64, 96, 3)
    assert np.abs(pixels - np.array(colour)).max() <= 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(noise(*SIZE), format, exif=exif)
    assert np.array_equal(pixels_of(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


def test_converting_in_strips_loses_no_row(monkeypatch):
    monkeypatch.setattr(decode, "_STRIP_PIXELS", 1000)
    assert np.array_equal(pixels_of(encoded(noise(*SIZE).convert("RGBA"))), noise(*SIZE))


def test_sizes_and_resampling_match_transformers():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

    generator = random.Random(0)
    for _ in range(2000):
        height, width = (int(2 ** generator.uniform(3.5, 11)) for _ in range(2))
        rows, columns = token_grid(height, width, VISION)
        assert (rows * 32, columns * 32) == smart_resize(height, width, 32, VISION.min_pixels, VISION.max_pixels)
    process = Qwen2VLImageProcessorPil(patch_size=16, size={"shortest_edge": 4096, "longest_edge": 262144})
    original = noise(150, 77)
    ours = process(Image.fromarray(pixels_of(encoded(original))), do_resize=False)
    assert np.array_equal(ours["pixel_values"], process(original)["pixel_values"])


def test_the_digest_follows_the_pixels_and_not_the_file():
    def digest(content):
        return load(data_url(content)).digest

    assert digest(PNG) == digest(encoded(PLAIN, "WEBP", lossless=True))
    assert digest(PNG) != digest(encoded(Image.new("RGB", SIZE[::-1], ORANGE)))
    assert digest(PNG) != digest(encoded(Image.new("RGB", SIZE, (240, 130, 21))))


def test_a_long_percent_encoded_url_is_read_whole():
    content = encoded(noise(200, 200))
    assert load("data:," + quote_from_bytes(content)).digest == load(data_url(content)).digest


def test_base64_as_clients_write_it():
    content = encoded(noise(*SIZE))
    spellings = (base64.encodebytes(content), base64.urlsafe_b64encode(content).rstrip(b"="))
    assert {load("DATA:;base64," + text.decode()).digest for text in spellings} == {load(data_url(content)).digest}


REFUSED = {
    "must start with": "picture.png",
    "must look like": "data:image/png;base64",
    "valid base64": "data:image/png;base64,é!",
    "not a PNG, JPEG": data_url(encoded(PLAIN, "TIFF")),
    "cut off": data_url(encoded(noise(*SIZE))[:2000]),
    "200 times": data_url(encoded(Image.new("L", (402, 2)))),
    "Video": "data:video/mp4;base64,AAAA",
    "Video is": data_url(b"\0\0\0\x18ftypmp42" + bytes(40)),
    "--allowed-local-media-path": "file:///picture.png",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_images_are_refused_with_the_cause(cause):
    with pytest.raises(RequestError, match=cause):
        load(REFUSED[cause])


def test_limits_are_checked_before_decoding(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(RequestError, match=r"96 x 64.*6,000 pixels"):
        load(data_url(PNG), max_image_pixels=6000)
    monkeypatch.setattr(fetch, "MAX_IMAGE_BYTES", len(PNG) - 1)
    with pytest.raises(RequestError, match="MiB"):
        load(data_url(PNG))


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_give_an_image_or_a_refusal():
    generator, refused = random.Random(0), 0
    for content, _ in list(AS_SEEN.values()) * 20:
        at = generator.randrange(len(content))
        try:
            load(data_url(content[:at] + generator.randbytes(2) + content[at + 2 :]), max_image_pixels=10**6)
        except RequestError:
            refused += 1
    assert refused > 50


def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    allowed, sibling = tmp_path / "media", tmp_path / "media-private"
    for folder in (allowed, sibling):
        folder.mkdir()
        (folder / "a b.png").write_bytes(PNG)
    with contextlib.suppress(OSError):
        (allowed / "link.png").symlink_to(sibling / "a b.png")
    assert load((allowed / "a b.png").as_uri(), allowed_local_media_path=str(allowed)).columns == 3
    for tail in (
        "-private/a%20b.png",
        "/../media-private/a%20b.png",
        "/%2e%2e/media-private/a%20b.png",
        "/link.png",
        "",
        "/%00",
    ):
        with pytest.raises(RequestError, match="not a readable file under"):
            load(allowed.as_uri() + tail, allowed_local_media_path=str(allowed))


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        port = self.server.server_port
        targets = {"/moved": "/image", "/loop": "/loop", "/elsewhere": f"http://localhost:{port}/image"}
        self.send_response(302 if self.path in targets else 404 if self.path == "/absent" else 200)
        if self.path in targets:
            self.send_header("Location", targets[self.path])
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(PNG)
            while self.path == "/endless":
                self.wfile.write(bytes(2**16))
            while self.path == "/slow" and not self.server.closing.wait(0.02):
                self.wfile.write(b"\0")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Site)
    server.requests, server.closing = [], threading.Event()
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def test_only_allowed_hosts_are_contacted_even_after_a_redirect(site):
    for domains in ((), ("27.0.0.1",), ("127.0.0.1:1",)):
        with pytest.raises(RequestError, match="--allowed-media-domains"):
            load(f"{site.url}/image", allowed_media_domains=domains)
    with pytest.raises(RequestError, match="localhost"):
        load(f"{site.url}/elsewhere", allowed_media_domains=("127.0.0.1",))
    assert site.requests == ["/elsewhere"]
    assert load(f"{site.url}/moved", allowed_media_domains=("127.0.0.1",)).digest == load(data_url(PNG)).digest


@pytest.mark.parametrize(
    ("path", "cause"), [("/absent", "404"), ("/loop", "redirects"), ("/endless", "MiB"), ("/slow", "took more than")]
)
def test_downloads_are_bounded(site, monkeypatch, path, cause):
    monkeypatch.setattr(fetch, "MAX_IMAGE_BYTES", 2**20)
    monkeypatch.setattr(fetch, "FETCH_SECONDS", 0.5 if path == "/slow" else 60)
    with pytest.raises(RequestError, match=cause):
        load(site.url + path, allowed_media_domains=("127.0.0.1",))
