import fnmatch
import shutil

import huggingface_hub
import pytest

from tandem.checkpoint.open import open_checkpoint, open_config
from tandem.errors import TandemError
from tandem.settings import EngineSettings
from tests.support.formats import edit_json


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Stands a folder in for a repository on the hub. Returns a function that lists what has been downloaded."""
    snapshot = tmp_path / "0123abcd"
    snapshot.mkdir()

    def stand_in(repository):
        def download(name, revision, allow_patterns, ignore_patterns):
            for path in repository.iterdir():
                if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                    shutil.copy(path, snapshot)
            return str(snapshot)

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        return lambda pattern: {path.name for path in snapshot.glob(pattern)}

    return stand_in


def test_only_the_needed_files_are_downloaded(scratch, publish):
    folder = scratch()
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (folder / name).write_text("unwanted")
    downloaded = publish(folder)
    open_config(EngineSettings("owner/model"))
    open_checkpoint(EngineSettings("owner/model", load_format="dummy"))
    assert "tokenizer.json" in downloaded("*") and not downloaded("*.safetensors")
    assert open_checkpoint(EngineSettings("owner/model")).catalog.stored
    assert downloaded("*") - downloaded("*.j*") == {"model.safetensors"}


def test_openvino_parts_that_are_off_are_not_downloaded(converted, publish):
    downloaded = publish(converted("openvino")[0])
    assert open_checkpoint(EngineSettings("owner/model", language_model_only=True)).config.has_mtp
    assert downloaded("*.bin") == {f"openvino_{part}_model.bin" for part in ("language", "text_embeddings", "mtp")}


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(scratch, publish):
    folder = scratch()
    edit_json(folder / "config.json", model_type="qwen3_5_moe")
    downloaded = publish(folder)
    with pytest.raises(TandemError, match="MoE"):
        open_checkpoint(EngineSettings("owner/model"))
    assert not downloaded("*.safetensors")


def test_a_failed_download_is_a_plain_message(monkeypatch):
    def fail(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(TandemError, match=r"owner/model.*No space left"):
        open_checkpoint(EngineSettings("owner/model"))
