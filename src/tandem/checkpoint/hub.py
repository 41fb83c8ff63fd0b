"""Downloads a model's files from the Hugging Face hub, into the hub's own cache."""

import glob
import logging
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tandem.checkpoint import openvino
from tandem.checkpoint.safetensors_index import INDEX_FILE, UNLISTED_SHARDS, read_index, shard_paths
from tandem.errors import TandemError

_DESCRIPTIONS = [
    *(f"{kind}_config.json" for kind in ("generation", "tokenizer", "preprocessor", "processor")),
    *(f"{kind}_config.json" for kind in ("quantization", "quantize", "hf_quant", "openvino")),
    *("config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.json", "chat_template.jinja"),
    "modules.json",
    INDEX_FILE,
]
"""Only what is read: offline, the hub's client refuses a snapshot that lacks any file that was asked for."""

log = logging.getLogger(__name__)


def fetch_descriptions(name: str, revision: str | None) -> Path:
    """Return the folder of a model, with its configs, tokenizer and chat template."""
    folder = _download(name, revision, _DESCRIPTIONS)
    if not (folder / "config.json").exists():  # It may be a LoRA adapter, which gets advice of its own.
        _download(name, folder.name, ["adapter_config.json"])
    return folder


def fetch_graphs(name: str, folder: Path, with_mtp: bool, with_vision: bool) -> None:
    """Adds a quantised OpenVINO export's graphs, which say how every matrix is stored."""
    if (folder / "openvino_config.json").exists():
        _download(name, folder.name, _graphs(with_mtp, with_vision))


def fetch_weights(name: str, folder: Path, with_mtp: bool, with_vision: bool) -> None:
    """Adds the weights to a folder that `fetch_descriptions` gave, from the same commit."""
    commit = folder.name
    if shards := sorted(set(read_index(folder).values())):
        _download(name, commit, [*shards, *UNLISTED_SHARDS])
        return
    _download(name, commit, ["model.safetensors", *UNLISTED_SHARDS])
    if not (folder / "model.safetensors").exists():
        _download(name, commit, ["*.safetensors"])
    if not shard_paths(folder):
        _download(name, commit, [file.removesuffix("xml") + "*" for file in _graphs(with_mtp, with_vision)])


def list_files(name: str, revision: str | None) -> list[str]:
    """Return the names of a repository's files. If the hub cannot be reached, return those that are in the cache."""
    from huggingface_hub import list_repo_files

    try:
        with _explained(name, revision):
            return list_repo_files(name, revision=revision)
    except TandemError:
        if cached := _cached_files(name, revision):
            log.info("The hub gave no list of %s's files, so only the files that are downloaded count.", name)
            return cached
        raise


def fetch_files(name: str, revision: str | None, files: Sequence[str]) -> Path:
    """Download exactly these files of a repository, and return the folder that holds them."""
    return _download(name, revision, [glob.escape(file) for file in files], with_subfolders=True)


def fetch_beginnings(name: str, revision: str | None, files: Sequence[str], size: int) -> Path:
    """Download the first `size` bytes of these files of a repository, and return a folder that holds only those."""
    from huggingface_hub import cached_assets_path

    key = zlib.crc32(repr((revision, list(files))).encode())
    with _explained(name, revision):
        folder = cached_assets_path("tandem", namespace=name, subfolder=f"beginnings-{key:08x}")
        for file in files:
            path = (folder / file).resolve()
            if not path.is_relative_to(folder):
                raise ValueError(f"the name {file!r} leads out of the repository")
            content = _read_beginning(name, revision, file, size)
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as temporary:
                temporary.write(content)
            Path(temporary.name).replace(path)  # Another process may be reading the earlier copy.
    return folder


def cached_file(name: str, revision: str | None, file: str) -> Path | None:
    """Return a repository's file if it has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(name, file, revision=revision)
    return Path(found) if isinstance(found, str) else None


def _read_beginning(name: str, revision: str | None, file: str, size: int) -> bytearray:
    """Return the first `size` bytes of a file. A mirror may ignore the range, so the reply is cut off here too."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    url, headers = hf_hub_url(name, file, revision=revision), build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
    content = bytearray()
    with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        hf_raise_for_status(response)
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) >= size:
                break
    return content


def _cached_files(name: str, revision: str | None) -> list[str]:
    from huggingface_hub import errors, scan_cache_dir

    try:
        snapshots = [snapshot for repo in scan_cache_dir().repos if repo.repo_id == name for snapshot in repo.revisions]
    except errors.CacheNotFound:
        return []
    for snapshot in snapshots:
        if (revision or "main") in (snapshot.commit_hash, *snapshot.refs):
            return [file.file_path.relative_to(snapshot.snapshot_path).as_posix() for file in snapshot.files]
    return []


def _graphs(with_mtp: bool, with_vision: bool) -> list[str]:
    wanted = {"mtp": with_mtp, "visual": with_vision}
    return [file for file, prefix in openvino.PREFIXES.items() if wanted.get(prefix.partition(".")[0], True)]


def _download(name: str, revision: str | None, patterns: list[str], with_subfolders: bool = False) -> Path:
    from huggingface_hub import snapshot_download  # Slow to import, and local folders never need it.

    from tandem.checkpoint.download_log import DownloadLog

    bars = None if sys.stderr.isatty() else DownloadLog
    ignored = None if with_subfolders else ["*/*"]
    with _explained(name, revision):
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored, tqdm_class=bars
            )
        )


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    """Turn the errors of the hub's client into messages for the user."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise TandemError(f"{name} is gated. Accept its terms on the hub, and set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise TandemError(f"{name} has no revision {revision!r} on the Hugging Face hub. Check --revision.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise TandemError(
            f"{name} is neither a folder here nor a model on the Hugging Face hub. "
            "Check the spelling; for a private model, set HF_TOKEN."
        ) from error
    except Exception as error:  # The hub's client lets through the errors of whichever transport it uses.
        reason = str(error).strip().partition("\n")[0]
        raise TandemError(
            f"{name} is not a folder here, and could not be downloaded from the Hugging Face hub: {reason}"
        ) from error
