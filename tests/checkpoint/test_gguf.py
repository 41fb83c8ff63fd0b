"""Finding GGUF files, reading their headers and tokenizers, and refusing bad files."""

import fnmatch
import json
import os
import shutil
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path

import httpx
import huggingface_hub
import numpy as np
import pytest

from tandem.chat.tokenizer import Tokenizer
from tandem.checkpoint.gguf import locate
from tandem.checkpoint.open import open_checkpoint, open_config
from tandem.checkpoint.source.choose import open_source
from tandem.contracts.deployment import DeviceInfo
from tandem.errors import TandemError
from tandem.placement.memory_plan import DoesNotFit
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings
from tests.support.models.checkpoints import write_checkpoint
from tests.support.models.gguf_files import Converter, split_tower, vocabulary_fields, write_gguf
from tests.support.shared import MODELS, SHARED, needs_shared


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Converter(write_checkpoint(tmp_path_factory.mktemp("tiny"), layers=2, vision=True))


@pytest.fixture
def write(tiny, tmp_path):
    """Returns a function that writes the model, its tower or its MTP head into `tmp_path`, with changes."""
    model, tower = split_tower(tiny.converted())

    def to(name, changes=None, keep=lambda tensor: True, more=None, **options):
        fields, arrays = (tiny.tower_fields(), tower) if "mmproj" in name else (tiny.fields(), model)
        arrays = {tensor: array for tensor, array in arrays.items() if keep(tensor)} | (more or {})
        return write_gguf(tmp_path / name, fields | (changes or {}), arrays, lambda _: "Q5_1", **options)

    return to


def opened(model, **flags):
    return open_checkpoint(EngineSettings(str(model), **flags))


def assert_refused(model, cause, **flags):
    for open_model in (open_checkpoint, open_config):
        with pytest.raises(TandemError, match=cause):
            open_model(EngineSettings(str(model), **flags))


def test_the_header_gives_the_checkpoints_config_template_and_defaults(tiny, write):
    write("mmproj.gguf")
    path = write("model.gguf", {"general.sampling.top_p": 0.95, "tokenizer.chat_template": "{{ messages }}"})
    found, expected = vars(opened(path).config), vars(opened(tiny.folder).config)
    assert found["vision"].image_token_id == expected["vision"].image_token_id
    assert found | {"vision": None} == expected | {"vision": None}
    assert open_source(path).generation_defaults() == {"top_p": 0.95}
    assert open_source(path).template() == "{{ messages }}"
    assert opened(path, hf_overrides={"max_position_embeddings": 99}).config.max_positions == 99


def test_llama_3_rope_scaling_comes_from_its_tensor(write):
    plain = opened(write("plain.gguf")).config.rope.inverse_frequencies
    divisors = np.linspace(1, 8, len(plain), dtype=np.float32)
    scaled = opened(write("scaled.gguf", more={"rope_freqs.weight": divisors})).config.rope.inverse_frequencies
    assert scaled == pytest.approx(plain / divisors)


def test_a_model_is_found_by_its_folder_by_any_part_and_without_a_suffix(write, tmp_path):
    blob = write("sha256-0a1b")
    names = opened(blob).catalog.stored.keys()
    write("model.gguf", split_max_tensors=20)
    first, second, *_ = sorted(tmp_path.glob("model-*"))
    for name in (tmp_path, first, second):
        assert opened(name).folder == str(first) and opened(name).catalog.stored.keys() == names
    assert_refused(shutil.copy(first, tmp_path / "other.gguf"), "keep the parts' own names")
    assert_refused(tmp_path, f"several GGUF models.*{first.name}, other.gguf")
    second.unlink()
    assert_refused(first, f"{second.name} is missing")


def test_the_tower_beside_a_model_is_used_only_if_it_is_the_models_own(tiny, write):
    model = write("model.gguf")
    write("mmproj-wide.gguf", {"clip.vision.projection_dim": 999})
    write("mmproj-other.gguf", {"general.name": "Other"})
    assert opened(model).config.vision is None and "mmproj-other.gguf" in opened(model).catalog.notes[0]
    assert opened(model, mmproj="mmproj-other.gguf").config.vision
    assert_refused(model, "width 999", mmproj="mmproj-wide.gguf")
    assert_refused(model, "no such file", mmproj="absent.gguf")
    assert_refused(tiny.folder, "are for GGUF models", mmproj="mmproj-other.gguf")
    assert_refused(write("mmproj-F16.gguf"), "is a vision tower")
    assert opened(model).config.vision
    write("mmproj-BF16.gguf")
    assert_refused(model, "mmproj-BF16.gguf, mmproj-F16.gguf. Choose one with --mmproj")
    assert opened(model, language_model_only=True).config.vision is None


def test_an_importance_matrix_is_refused_as_what_it_is(write):
    path = write("imatrix_unsloth.gguf", {"general.type": "imatrix"})
    assert_refused(path, "importance matrix. Serve the model's own file")


def test_the_mtp_head_may_be_a_file_of_its_own(write):
    without = {"qwen35.block_count": 2, "qwen35.nextn_predict_layers": 0}
    model = write("model.gguf", without, keep=lambda name: not name.startswith("blk.2."))
    head = write("head.gguf", keep=lambda name: not name.startswith(("blk.0.", "blk.1.")))
    assert not opened(model).config.has_mtp
    assert opened(model, mtp_file=str(head)).catalog.stored["mtp.fc.weight"].data.path == head
    assert_refused(model, "has no MTP head", mtp_file=str(model))
    assert_refused(model, "use --mtp-file", draft_model=str(head))
    assert_refused(head, "pass it as --mtp-file")
    head.rename(head.with_name("mtp-model.gguf"))
    assert opened(model).config.has_mtp and not opened(model, num_speculative_tokens=0).config.has_mtp


@pytest.fixture
def snapshot(write, tmp_path, monkeypatch):
    """Stands the files in `tmp_path` in for a repository on the hub. Returns the folder that downloads go to."""
    folder = tmp_path / "snapshot"
    folder.mkdir()

    def names(*_, **__):
        return [path.name for path in tmp_path.glob("*.gguf")]

    def download(name, allow_patterns, **_):
        for pattern in allow_patterns:
            for file in fnmatch.filter(names(), pattern):
                shutil.copy(tmp_path / file, folder)
        return folder

    def reply(request):
        last = int(request.headers["Range"].removeprefix("bytes=0-"))
        return httpx.Response(206, content=(tmp_path / request.url.path.rpartition("/")[2]).read_bytes()[: last + 1])

    def cached(name, file, **_):
        return str(folder / file) if (folder / file).exists() else None

    monkeypatch.setattr(huggingface_hub, "list_repo_files", names)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(huggingface_hub, "get_session", lambda: httpx.Client(transport=httpx.MockTransport(reply)))
    assets = partial(huggingface_hub.cached_assets_path, assets_dir=tmp_path / "assets")
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", assets)
    monkeypatch.setattr(locate, "_HEADER_BYTES", 20_000)
    return folder


def test_a_tag_downloads_that_model_alone(write, snapshot):
    for name in ("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf"):
        write(name)
    assert_refused("owner/m-GGUF", "several GGUF models.*m-Q4_K_M.gguf, m-Q8_0.gguf")
    assert_refused("owner/m:Q2_K", "no GGUF model named Q2_K.*m-Q8_0.gguf")
    assert opened("owner/m:q4_k_m").config.vision is None
    assert [path.name for path in snapshot.iterdir()] == ["m-Q4_K_M.gguf"]
    assert opened("owner/m:UD-Q4_K_M", mmproj="mmproj-F16.gguf").config.vision


def test_a_model_on_the_hub_is_planned_and_refused_from_its_headers_alone(write, snapshot):
    write("m-Q4_K_M.gguf", split_max_tensors=30)
    write("mmproj-F16.gguf")
    settings = EngineSettings("owner/m:Q4_K_M", mmproj="mmproj-F16.gguf")
    planned = open_config(settings)
    assert Path(planned.folder).stat().st_size == 20_000
    with pytest.raises(DoesNotFit):
        prepare(settings, [DeviceInfo("xpu:0", "small", 2**28)])
    assert not any(snapshot.iterdir())
    served = open_checkpoint(settings)
    assert Path(served.folder).parent == snapshot and served.config.vision
    assert (planned.config, planned.catalog.formats) == (served.config, served.catalog.formats)


def test_a_file_of_ollamas_library_gives_its_language_model(tiny, write, tmp_path):
    model, tower = split_tower(tiny.converted())
    own = {name.replace("ssm_dt.bias", "ssm_dt").replace("blk.2.", "mtp.layers.0."): model[name] for name in model}
    own |= {name.replace("mm.", "v.merger."): tower[name] for name in tower}
    fields = {key: value for key, value in tiny.fields().items() if "recurrent" not in key and "nextn" not in key}
    fields |= {"qwen35.block_count": 2, "qwen35.attention.head_count_kv": [0, 2], "qwen35.ssm.v_head_reordered": True}
    fields["tokenizer.ggml.token_type"] = [min(kind, 4) for kind in fields["tokenizer.ggml.token_type"]]
    blob, usual = write_gguf(tmp_path / "sha256-0a1b", fields, own, lambda _: "Q5_1"), write("usual.gguf")
    found, expected = opened(blob), opened(usual, num_speculative_tokens=0)
    assert found.config == expected.config
    for name, weight in expected.catalog.stored.items():
        assert found.catalog.stored[name].data.read_bytes() == weight.data.read_bytes()
    assert open_source(blob).tokenizer() == open_source(usual).tokenizer()
    assert [note.partition(":")[0] for note in found.catalog.notes] == ["Images are off", "Drafts are off"]
    with_both = opened(blob, mmproj=str(write("mmproj.gguf")), mtp_file=str(usual))
    assert with_both.config.vision and with_both.config.has_mtp and not with_both.catalog.notes
    for path in tmp_path.glob("*.gguf"):
        path.unlink()
    for name in (tmp_path, "qwen3.8:27b"):
        assert_refused(name, "ollama show --modelfile")


def test_a_folder_is_searched_through_its_subfolders(write, tmp_path):
    for name in ("snapshots/0a1b", "Q8_0"):
        (tmp_path / name).mkdir(parents=True)
    path = write("snapshots/0a1b/m-Q4_K_M.gguf")
    assert opened(tmp_path).folder == str(path)
    shutil.copy(path, tmp_path / "Q8_0/m-Q8_0.gguf")
    assert_refused(tmp_path, "several GGUF models.*Q8_0/m-Q8_0.gguf, snapshots/0a1b/m-Q4_K_M.gguf")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "gemma3"}, "architecture 'gemma3' is not supported"),
        ({"qwen35.block_count": 2**31 - 1}, "block_count"),
        ({"qwen35.attention.head_count": 0}, "head_count"),
        ({"qwen35.feed_forward_length": 128}, r"ffn_gate.weight has the shape \[256, 64\]"),
        ({"qwen35.rope.scaling.type": "longrope"}, "longrope"),
        ({"qwen35.pooling_type": 3}, "embedding"),
    ],
)
def test_a_header_that_cannot_be_served_is_refused(write, changes, cause):
    assert_refused(write("model.gguf", changes), cause)


def test_missing_and_unknown_tensors_and_further_rounding_are_refused(write):
    assert_refused(write("less.gguf", keep=lambda name: name != "blk.1.attn_k.weight"), "attn_k.weight is missing")
    assert_refused(write("more.gguf", more={"blk.1.attn_sinks": np.ones(4, np.float32)}), "attn_sinks has no place")
    assert_refused(write("model.gguf"), "already quantised", quantization="int4")


def test_a_damaged_file_is_refused_with_the_cause(write):
    path = write("model.gguf")
    whole = path.read_bytes()

    def patched(offset, form, number):
        return whole[:offset] + struct.pack(form, number) + whole[offset + struct.calcsize(form) :]

    tokens = whole.index(b"tokenizer.ggml.tokens") + len(b"tokenizer.ggml.tokens") + 8
    tensor_type = whole.index(b"token_embd.weight") + len(b"token_embd.weight") + 20
    for content, cause in [
        *((whole[:size], "cut off") for size in (6, 20, 300, tokens + 999, tensor_type, len(whole) - 64)),
        (b"", "not a GGUF file"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (patched(4, "<I", 9), "version 9"),
        (patched(8, "<Q", 2**60), "lists [0-9,]+ tensors"),
        (patched(16, "<Q", 2**60), "lists [0-9,]+ metadata fields"),
        (patched(24, "<Q", 2**63), "lists [0-9,]+ bytes"),
        (patched(tokens, "<Q", 2**40), "lists [0-9,]+ array elements"),
        (patched(tokens + 8, "<Q", 2**40), "lists [0-9,]+ bytes of text"),
        (patched(tensor_type, "<I", 999), "token_embd.weight has the type number 999"),
        (patched(tensor_type, "<I", 34), "has the type TQ1_0"),
    ]:
        path.write_bytes(content)
        assert_refused(path, cause)


def test_the_tokenizer_adds_bos_only_if_asked_and_an_unknown_one_names_the_cure(write):
    asks = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 7}
    plain, with_bos = (Tokenizer(open_source(write("model.gguf", changes)).tokenizer()) for changes in ({}, asks))
    assert with_bos.encode("a b", add_special_tokens=True) == [7, *plain.encode("a b", add_special_tokens=True)]
    with pytest.raises(TandemError, match=r"'tekken'.*--tokenizer"):
        open_source(write("model.gguf", {"tokenizer.ggml.pre": "tekken"})).tokenizer()


def test_opening_a_file_does_not_import_torch(write):
    code = (
        "import sys, pathlib; from tandem.checkpoint.source.choose import open_source; "
        "assert open_source(pathlib.Path(sys.argv[1])).tokenizer() and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, write("model.gguf")], check=True)


@needs_shared
def test_the_plan_names_widened_types():
    path = MODELS / "gguf/mini-UD-Q4_K_XL.gguf"
    assert "1 in IQ3_S, 1 in Q3_K" in opened(path).catalog.notes[0]
    assert_refused(path, "already quantised", quantization="int8")  # Some of its matrices are Q8_0.


@needs_shared
@pytest.mark.skipif(not os.environ.get("TANDEM_TEST_SLOW"), reason="set TANDEM_TEST_SLOW=1")
def test_the_real_vocabulary_gives_the_same_ids(tmp_path):
    folder = SHARED / "qwen3.8-27b/vocabulary"
    fields = {"general.architecture": "qwen35"} | vocabulary_fields(folder / "tokenizer.json", 248320)
    tokenizer = Tokenizer(open_source(write_gguf(tmp_path / "vocabulary.gguf", fields, {})).tokenizer(), 248320)
    original = Tokenizer(open_source(folder).tokenizer(), 248320)
    chats = [json.loads(line) for line in (folder / "chats.jsonl").read_text(encoding="utf-8").splitlines()]
    assert len(chats) == 30 and (tokenizer.size, tokenizer.control_ids) == (original.size, original.control_ids)
    for chat in chats:
        assert tokenizer.encode(chat["render"]) == chat["ids"], chat["name"]
    typed = tokenizer.escaper.escape(" ".join(tokenizer.control_ids))
    ids, _ = tokenizer.encode_rendered(typed, (), None)
    assert ids == original.encode_rendered(typed, (), None)[0] and not set(ids) & set(tokenizer.control_ids.values())
