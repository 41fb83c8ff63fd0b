"""No setting is dropped in silence: each is honoured, named in the log as unnecessary, or refused."""

import json
import logging
from pathlib import Path

import pytest

from tandem.api.defaults.sampling import GenerationConfig
from tandem.cli.flags.json_flags import GENERATION_KEYS
from tandem.cli.flags.qualify import qualify_parser
from tandem.cli.flags.serve import GROUPS
from tandem.cli.main import UsageError
from tandem.errors import TandemError
from tests.cli.test_launch import changes, parse, settings
from tests.support.models.tokenizer import CHAT_TEMPLATE, write_tokenizer
from tests.support.scripted import scripted_server
from tests.support.shared import SHARED, needs_shared

PATH_FLAGS = [
    flag
    for group in GROUPS.values()
    for flag in group
    if flag.placeholder in ("DIR", "FILE", "TEMPLATE", "MODEL") and flag.name != "--model"
]


@pytest.fixture
def from_file(tmp_path, monkeypatch):
    def read(text, line=""):
        (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
        return parse(f"m {line} --config", tmp_path / "c.yaml")

    for name in ("HOME", "USERPROFILE", "MODELS"):
        monkeypatch.setenv(name, str(tmp_path))
    return read


@pytest.mark.parametrize("flag", PATH_FLAGS, ids=lambda flag: flag.name)
def test_every_path_takes_the_home_folder_and_can_be_turned_off(flag, from_file, tmp_path):
    def value(text, line=""):
        line += " --ssl-certfile c" if flag.name == "--ssl-keyfile" else ""
        return settings(from_file(f"{flag.name[2:]}: {text}\n", line))[flag.setting]

    assert Path(value("~/x")) == Path(value("$MODELS/x")) == tmp_path / "x"
    assert [value(word) for word in ("false", "No", "off", "None", "null")] == [None] * 5
    assert value("x", f"{flag.name} false") is None
    assert value("./false") == "./false"
    for text, cause in [("true", "is not a path"), ("$NOT_SET_HERE/x", "unset variable")]:
        with pytest.raises(UsageError, match=cause):
            value(text)


def test_other_paths(from_file, tmp_path):
    assert Path(parse("$MODELS/m").engine.model) == tmp_path / "m"
    assert Path(parse("m -sc.model ~/dflash").engine.draft_model) == tmp_path / "dflash"
    assert qualify_parser().parse_args(["url", "--out=~/x"]).out == tmp_path / "x"
    assert from_file("hf-token: true").process.hf_token is None
    with pytest.raises(UsageError, match="~/ for the home folder"):
        from_file("disk-cache: ~")


def test_a_published_drafter_line_is_honoured_and_its_tuning_is_named_once():
    config = {"method": "dflash", "model": "a/b", "num_speculative_tokens": 7, "revision": "v2", "quantization": "fp8"}
    launch = parse("m -sc", json.dumps(config | {"draft_sample_method": "probabilistic"}))
    expected = {"draft_model": "a/b", "num_speculative_tokens": 7, "draft_revision": "v2", "draft_quantization": "fp8"}
    assert changes(launch) == expected
    [note] = launch.notes
    assert note.startswith("Unnecessary here: --speculative-config.draft_sample_method (")


@pytest.mark.parametrize(
    ("text", "cures"),
    [
        (
            "override-generation-config: {temprature: 0.6, top-p: 0.5, max_tokens: 7}",
            ["mean temperature?", "mean top_p?", "mean max_new_tokens?"],
        ),
        ("override-generation-config: {enable_thinking: false}", ["belongs in --default-chat-template-kwargs"]),
        ("default-chat-template-kwargs: {enable-thinking: false}", ["mean enable_thinking?"]),
        ("default-chat-template-kwargs: {temperature: 0.5}", ["belongs in --override-generation-config"]),
        ("default-chat-template-kwargs:\n  enable_thinking:", ["no value for 'enable_thinking'"]),
        ("hf-overrides: {rope_paramters: {factor: 4}}", ["mean rope_parameters?"]),
        ("hf-overrides: {text_config: {rope_parameters: {facter: 4}}}", ["'text_config.rope_parameters.facter'"]),
        ("hf-overrides: {rope_type: yarn}", ["belongs inside rope_parameters"]),
        ("hf-overrides: {rope_scaling: {max_position_embeddings: 9}}", ["belongs at the top level"]),
        ("speculative-config: {revison: a}", ["mean revision?"]),
        ("speculative-config: {rejection_sample_method: synthetic}", ["would change results"]),
        ("compilation-config: {cudagraph-mode: NONE}", ["mean cudagraph_mode?"]),
        ("limit-mm-per-prompt: {images: 1}", ["mean image?"]),
        ("limit-mm-per-prompt: {image: {cuont: 1}}", ["mean count?"]),
        ("reasoning-config: {reasoning_end: x}", ["mean reasoning_end_str?"]),
        ("""override-generation-config: '{"top_k": 1, "top_k": 2}'""", ["'top_k' twice"]),
    ],
)
def test_misspelt_and_misplaced_keys_are_refused_with_the_right_spelling(from_file, text, cures):
    with pytest.raises(UsageError) as refusal:
        from_file(text)
    assert [cure for cure in cures if cure not in str(refusal.value)] == []


@pytest.mark.parametrize(
    ("text", "line", "named"),
    [
        ("override-generation-config: {top_k: 2, eos_token_id: 1}", "", "--override-generation-config.eos_token_id"),
        ("hf-overrides: {text_config: {bos_token_id: 1}}", "", "--hf-overrides.text_config.bos_token_id"),
        ("speculative-config: {method: mtp, model: a/b}", "", "--speculative-config.model"),
        ("compilation-config: {cudagraph_mode: NONE, mode: 3}", "", "--compilation-config.mode"),
        ("limit-mm-per-prompt: {image: 2, video: 1}", "", "--limit-mm-per-prompt.video"),
        ("disk-cache-gb: 5", "", "--disk-cache-gb"),
        ("draft-model: a/b", "--num-speculative-tokens 0", "--draft-model"),
        ("hf-overrides: {rope_theta: 9}", "--hf-overrides.head_dim 8", "--hf-overrides.rope_theta"),
    ],
)
def test_what_changes_nothing_is_named(from_file, text, line, named):
    [note] = from_file(text, line).notes
    assert note.startswith(f"Unnecessary here: {named} (")


@needs_shared
def test_a_whole_real_config_can_be_pasted_as_overrides():
    for path in sorted(SHARED.glob("qwen*/**/config.json")):
        text = path.read_text(encoding="utf-8")
        assert parse("m --hf-overrides", text).engine.hf_overrides == json.loads(text)


def test_a_json_flag_that_is_given_twice_keeps_the_keys_of_both():
    flag = "--override-generation-config"
    launch = parse("m", flag, '{"top_k": 1, "top_p": 0.5}', flag, '{"top_k": 2}')
    assert launch.server.override_generation_config == {"top_k": 2, "top_p": 0.5}


def test_the_reported_launch_line_keeps_the_rest_of_a_partly_overridden_flag(from_file):
    launch = from_file("speculative-config: {model: a/dflash, num_speculative_tokens: 7}", "--num-speculative-tokens 3")
    again = parse("", *launch.server.launch_arguments[1:])
    assert changes(launch) == changes(again) == {"draft_model": "a/dflash", "num_speculative_tokens": 3}


def test_the_accepted_generation_keys_are_those_that_the_server_reads():
    assert set(GENERATION_KEYS) == set(GenerationConfig.__struct_fields__)


def test_template_arguments_are_compared_with_the_template_and_its_outer_white_space_is_dropped(tmp_path, caplog):
    write_tokenizer(tmp_path)
    with scripted_server(tmp_path, chat_template=CHAT_TEMPLATE) as api:
        api.chat()
        clean = api.engine.prompt
    padded = "\n \n{# A comment #}" + CHAT_TEMPLATE + "{% if true %}{% endif %} \n\n\n"
    (tmp_path / "chat_template.jinja").write_text(padded, encoding="utf-8")
    with scripted_server(tmp_path, default_chat_template_kwargs={"enable_thinking": True, "mood": "calm"}) as api:
        api.chat()
        assert api.engine.prompt == clean
    [warning] = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "--default-chat-template-kwargs.mood" in warning
    with (
        pytest.raises(TandemError, match=r"Did you mean enable_thinking\?"),
        scripted_server(tmp_path, default_chat_template_kwargs={"enable_thinkng": False}),
    ):
        pass
