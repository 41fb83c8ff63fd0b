import fnmatch
import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from tandem.checkpoint.open import open_checkpoint, open_config
from tandem.cli.main import main
from tandem.errors import TandemError
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings
from tests.support.models.dflash import write_dflash
from tests.support.models.formats import QUANTIZATION_CONFIGS, edit_json


def copy_matching(repository, snapshot, patterns):
    snapshot.mkdir(parents=True, exist_ok=True)
    for path in repository.iterdir():
        if any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns):
            shutil.copy(path, snapshot)
    return str(snapshot)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Stands a folder in for a repository on the hub. Returns a function that lists what has been downloaded."""
    snapshot = tmp_path / "0123abcd"

    def stand_in(repository):
        def download(name, revision, allow_patterns, ignore_patterns, tqdm_class):
            return copy_matching(repository, snapshot, allow_patterns)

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
    edit_json(folder / "config.json", model_type="qwen2_moe")
    downloaded = publish(folder)
    with pytest.raises(TandemError, match=r"MoE.*download Qwen/"):
        open_checkpoint(EngineSettings("owner/model"))
    assert not downloaded("*.safetensors")


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"desc_act": True}, {}, "act-order"),
        ({}, {"quantization": "fp8"}, "already quantised"),
        ({"dynamic": {"+:.*down_proj": {"bits": 3}}}, {}, "3-bit"),
        ({}, {"kv_cache_tokens": 2**35}, "does not fit"),
        ({}, {"tensor_parallel_size": 3}, "cannot be split"),
    ],
)
def test_plan_and_serve_refuse_alike_before_any_weights_are_fetched(scratch, publish, capsys, changes, flags, cause):
    folder = scratch("gptq")
    edit_json(folder / "config.json", quantization_config=QUANTIZATION_CONFIGS["gptq"] | changes)
    downloaded = publish(folder)
    with pytest.raises(TandemError, match=cause) as refusal:
        prepare(EngineSettings("owner/model", devices=("cpu",), **flags))
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    assert main(["plan", "owner/model", "--devices", "cpu", *words]) == 1
    assert str(refusal.value) in capsys.readouterr().err
    assert not downloaded("*.safetensors")


def test_an_openvino_export_is_planned_from_its_graphs(converted, publish):
    folder = converted("openvino-int4")[0]
    downloaded = publish(folder)
    predicted = open_config(EngineSettings("owner/model"))
    assert downloaded("*.xml") and not downloaded("*.bin")
    assert predicted.catalog.formats == open_checkpoint(EngineSettings("owner/model")).catalog.formats


def test_a_draft_model_is_checked_before_either_download_and_fetched_by_name(plain, tmp_path, monkeypatch):
    repositories = {"owner/model": plain, "owner/drafter": write_dflash(tmp_path / "drafter", plain)}
    repositories["owner/other"] = write_dflash(tmp_path / "other", plain, num_target_layers=9)

    def download(name, revision, allow_patterns, ignore_patterns, tqdm_class):
        return copy_matching(repositories[name], tmp_path / "cache" / name, allow_patterns)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(TandemError, match="made for another model"):
        open_checkpoint(EngineSettings("owner/model", draft_model="owner/other"))
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    deployment = prepare(EngineSettings("owner/model", draft_model="owner/drafter", devices=("cpu",)))
    assert deployment.config.dflash and (Path(deployment.draft_folder) / "model.safetensors").is_file()


def test_offline_only_the_files_that_are_read_must_be_cached(scratch, tmp_path, monkeypatch):
    """With the hub's own client, on a cache whose listing of the repository has more than was downloaded."""
    trees = pytest.importorskip("huggingface_hub._tree_cache", reason="this client keeps no listings")
    storage, commit = tmp_path / "hub" / "models--owner--model", "a" * 40
    snapshot = shutil.copytree(scratch(), storage / "snapshots" / commit)
    (storage / "refs").mkdir()
    (storage / "refs" / "main").write_text(commit)
    names = [*(path.name for path in snapshot.iterdir()), "trainer_state.json", "adapter_config.json", "old.jinja"]
    trees.write_tree_cache(str(storage), commit, dict.fromkeys(names, trees.TreeCacheEntry(size=1, blob_id="0" * 40)))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(storage.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(EngineSettings("owner/model")).catalog.stored
    (snapshot / "generation_config.json").unlink()
    with pytest.raises(TandemError, match=r"generation_config\.json"):
        open_checkpoint(EngineSettings("owner/model"))


def test_a_failed_download_is_a_plain_message(monkeypatch):
    def fail(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(TandemError, match=r"owner/model.*No space left"):
        open_checkpoint(EngineSettings("owner/model"))


def test_each_model_is_fetched_at_its_own_revision(scratch, tmp_path, monkeypatch):
    model = scratch()
    repositories = {"owner/model": model, "owner/drafter": write_dflash(tmp_path / "drafter", model)}
    revisions = {}

    def download(name, revision, allow_patterns, ignore_patterns, tqdm_class):
        revisions.setdefault(name, revision)
        return copy_matching(repositories[name], tmp_path / "snapshots" / name, allow_patterns)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    open_config(EngineSettings("owner/model", revision="v1", draft_model="owner/drafter", draft_revision="v2"))
    assert revisions == {"owner/model": "v1", "owner/drafter": "v2"}


ADAPTER = {"adapter_config.json": {"base_model_name_or_path": "Qwen/Base"}, "adapter_model.safetensors": {}}
QWEN3 = {"config.json": {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}}


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        (ADAPTER, "LoRA adapter.* Merge it into Qwen/Base"),
        (QWEN3 | {"modules.json": [{"type": "sentence_transformers.models.Pooling"}]}, "embedding.* another port"),
        ({"config.json": {"model_type": "xlm-roberta"}, "pytorch_model.bin": {}}, "embedding.* another port"),
        ({"config.json": {"architectures": ["Qwen3ForSequenceClassification"]}}, "reranking.* another port"),
    ],
)
@pytest.mark.parametrize("on_hub", [False, True])
def test_adapters_and_embedding_models_are_answered_with_what_to_do(files, advice, on_hub, tmp_path, publish, capsys):
    folder = tmp_path / "model"
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    publish(folder)
    model = "owner/model" if on_hub else str(folder)
    assert main(["plan", model, "--card-memory", "32", "--card-kind", "xpu"]) == 1
    message = capsys.readouterr().err
    assert re.search(advice, message) and "27B" not in message
    with pytest.raises(TandemError, match=advice):
        open_checkpoint(EngineSettings(model))


def test_a_folder_with_a_config_counts_as_an_adapter_only_without_whole_weights(scratch):
    folder = scratch()
    (folder / "adapter_config.json").write_text("{}")
    assert open_checkpoint(EngineSettings(str(folder))).catalog.stored
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    with pytest.raises(TandemError, match="LoRA adapter"):
        open_config(EngineSettings(str(folder)))
