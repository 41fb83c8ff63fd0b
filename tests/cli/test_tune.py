"""The search, against scripted servers whose clock the test sets; and the whole command, on real CPU ranks."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from tandem.cli.launch import launch_parser, parse_launch
from tandem.cli.main import main
from tandem.cli.tune import command
from tandem.cli.tune.setups import Setups, label
from tandem.cli.tune.traffic import Round
from tandem.cli.tune.trials import Trial, best, tied
from tandem.contracts.deployment import DeviceInfo
from tandem.errors import TandemError
from tandem.qualify.client import Endpoint
from tests.qualify.mock import Scorer
from tests.support.planting import plant
from tests.support.server import TANDEM, launch
from tests.support.shared import MODELS, SHARED, needs_shared

pytestmark = needs_shared
MINI = str(MODELS / "mini-bf16")
SMALL = ["--agents", "2", "--prompt-tokens", "30", "--turn-tokens", "10", "--output-tokens", "8"]
DRAFTS = "--num-speculative-tokens"


class Servers:
    """Stands in for `running_server`. `adjust(flags, mock)` sets each server's pace and faults."""

    def __init__(self, adjust):
        self.adjust, self.started, self.now, self.mock = adjust, [], 0.0, None

    def sleep(self, seconds):
        self.now += seconds

    @contextlib.asynccontextmanager
    async def __call__(self, flags, log):
        self.started.append(flags)
        self.mock = mock = Scorer()
        mock.sleep, mock.pace = self.sleep, 0.01
        if self.adjust(flags, mock) == "hang":
            await asyncio.Event().wait()
        async with Endpoint("http://127.0.0.1/v1", clock=lambda: self.now, transport=mock.transport()).connected() as e:
            yield e


@pytest.fixture
def tune(tmp_path, monkeypatch):
    def run(adjust, *flags, sizes=SMALL, status=0):
        servers = Servers(adjust)
        monkeypatch.setattr(command, "running_server", servers)
        out = str(tmp_path / "tuned.yaml")
        assert main(["tune", MINI, "--devices", "cpu", "--out", out, *sizes, *flags]) == status
        return servers

    return run


def written(folder):
    return parse_launch(launch_parser("tandem serve", ""), ["--config", str(folder / "tuned.yaml")], environment={})


def trials(folder):
    report = json.loads((folder / "tuned.yaml.tune" / "tune.json").read_text("utf-8"))
    return {label(trial["setup"]): trial for trial in report["trials"]}


def test_the_fastest_set_up_that_answers_rightly_is_written_with_the_users_flags(tune, tmp_path):
    def adjust(flags, mock):
        mock.pace = {"0": 0.02, "3": 0.008, "2": 0.001, "5": 0.001}.get(flags.get(DRAFTS), 0.01)
        mock.rot = {"2": "wrong answer", "5": "wall"}.get(flags.get(DRAFTS))

    template = ["--default-chat-template-kwargs", '{"a": "b: #c"}', "--served-model-name", "no", "1.10"]
    tune(adjust, *template, "--no-enable-log-requests", "--host", "0.0.0.0", "--api-key", "sesame")
    config, tried = written(tmp_path), trials(tmp_path)
    assert (config.engine.num_speculative_tokens, config.engine.max_copy_tokens, config.engine.model) == (3, 15, MINI)
    assert config.server.default_chat_template_kwargs == {"a": "b: #c"}
    assert (config.server.served_model_names, config.server.log_requests) == (("no", "1.10"), False)
    assert config.server.host == "127.0.0.1"
    assert not any("sesame" in path.read_text("utf-8") for path in tmp_path.rglob("*") if path.is_file())
    assert [(trial["state"], len(trial["rounds"])) for trial in tried.values()] == [
        *[("measured", 6), ("slow", 1), ("measured", 6), ("failed", 0), ("failed", 0)]
    ]


def test_copied_drafts_are_tried_where_they_are_off_and_a_tie_is_called_a_tie(tune, capsys):
    assert [flags.get("--max-copy-tokens") for flags in tune(lambda *_: None, DRAFTS, "0").started[:2]] == [None, "15"]
    assert "It is a tie with: --max-copy-tokens 15" in capsys.readouterr().out


def test_lossy_set_ups_are_tried_only_when_asked_and_come_with_their_quality(tune, tmp_path, capsys):
    def adjust(flags, mock):
        if flags.get("--quantization") == "int4":
            mock.pace, mock.worse_from = 0.005, 0

    fixed = [DRAFTS, "0", "--max-copy-tokens", "0", "--kv-cache-dtype", "auto"]
    assert len(tune(adjust, *fixed).started) == 1
    tune(adjust, *fixed, "--lossy")
    assert written(tmp_path).engine.quantization == "int4"
    tried = trials(tmp_path)
    assert [tried[f"-q {name}"]["quality"]["same_likeliest"] for name in ("int4", "int8", "fp8")] == [0, 1, 1]
    assert "perplexity +100.00" in capsys.readouterr().out
    assert tune(adjust, *fixed).started == []
    assert written(tmp_path).engine.quantization is None


def test_the_duration_ends_a_trial_and_the_same_command_goes_on_from_there(tune, tmp_path, capsys):
    def hang_without_drafts(flags, mock):
        return "hang" if flags.get(DRAFTS) == "0" else None

    tune(hang_without_drafts, "--duration", "10s")
    assert "still untried" in capsys.readouterr().out and list(trials(tmp_path)) == ["as given"]
    assert tune(lambda flags, mock: None).started[0][DRAFTS] == "0"
    tune(lambda flags, mock: None, "--max-model-len", "512", status=1)
    assert "differs in: --max-model-len" in capsys.readouterr().err


def test_a_set_up_that_froze_the_machine_is_not_tried_again(tune, tmp_path):
    progress, on_disk = tmp_path / "tuned.yaml.tune" / "progress.json", []

    def freeze(flags, mock):
        if flags.get(DRAFTS) == "0":
            on_disk.append(progress.read_bytes())
            raise asyncio.CancelledError

    tune(freeze, status=2)
    progress.write_bytes(on_disk[0])
    assert "0" not in [flags.get(DRAFTS) for flags in tune(freeze).started]
    assert "froze" in trials(tmp_path)[f"{DRAFTS} 0"]["detail"]


def test_the_users_prompts_are_the_traffic(tune, tmp_path):
    (tmp_path / "prompts.txt").write_text("Tell me of owls.\nTell me of foxes.\n")
    flags = ["--prompts", str(tmp_path / "prompts.txt"), DRAFTS, "0", "--max-copy-tokens", "0"]
    bodies = tune(lambda flags, mock: None, *flags, sizes=["--agents", "2"]).mock.bodies
    assert sorted(body["messages"][0]["content"][11:] for body in bodies[-6:]) == ["foxes."] * 3 + ["owls."] * 3


def test_a_file_that_tune_did_not_write_is_kept(tune, tmp_path, capsys):
    (tmp_path / "tuned.yaml").write_text("port: 1\n")
    assert tune(None, status=1).started == []
    assert "did not write it" in capsys.readouterr().err


def test_a_tie_goes_to_the_lossless_and_then_to_the_simpler_set_up():
    def trial(setup, *rates):
        return Trial(setup, "measured", rounds=[Round(rate) for rate in rates])

    plain, close, lossy = (
        trial({}, 100, 100),
        trial({DRAFTS: "3"}, 100.5, 100.5),
        trial({"--quantization": "int8"}, 103),
    )
    assert best([plain, close, lossy]) is plain
    assert not tied(plain, trial({}, 105, 105)) and tied(plain, trial({}, 100, 110))


def test_on_two_b70s_the_plan_prunes_replicas_and_every_link_and_drafter_is_offered():
    parser, real = launch_parser("tandem serve", ""), SHARED / "qwen3.8-27b"
    drafter = json.dumps({"method": "dflash", "model": str(real / "dflash2")})
    line = [str(real / "fp8"), "--load-format", "dummy", "--speculative-config", drafter]
    cards = [DeviceInfo(f"xpu:{index}", "B70", 32 * 2**30) for index in range(2)]
    setups = Setups(parser, parse_launch(parser, line, environment={}), cards)
    tensor, pipeline, replicas = setups.first()
    assert [label(each).partition(" --")[0] for each in (tensor, pipeline, replicas)] == ["-tp 2", "-pp 2", "-dp 2"]
    assert setups.fit(tensor).max_context > 100_000
    with pytest.raises(TandemError, match="does not fit"):
        setups.fit(replicas)
    drafters, links, depths, copies, screening = (stage(tensor) for stage in setups.later_stages(lossy=False))
    assert (copies, screening) == ([], [])
    assert [label(each) for each in drafters] == ["-tp 2", f"-tp 2 {DRAFTS} 0"]
    assert [each["--link"] for each in links][:2] == ["shm-polling", "shm"]
    assert [each[DRAFTS] for each in depths] == ["7", "4"]


CRASH_OR_HANG = """
import os, pathlib, time, psutil
config = next(word for word in psutil.Process().parent().cmdline() if word.startswith("--config="))
flags = pathlib.Path(config.removeprefix("--config=")).read_text()
if "tensor-parallel-size: '2'" in flags:
    os._exit(9)
if "data-parallel-size: '2'" in flags:
    pathlib.Path(os.environ["HUNG"], str(os.getpid())).touch()
    time.sleep(600)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="stops tune with SIGTERM")
def test_on_cpu_ranks_tune_survives_a_crash_an_interruption_and_a_hang(tmp_path):
    hung = tmp_path / "hung"
    hung.mkdir()
    env = plant(tmp_path, CRASH_OR_HANG) | {"HUNG": str(hung)}
    line = [*TANDEM, "tune", MINI, "--devices", "cpu,cpu", "--out", str(tmp_path / "tuned.yaml"), *SMALL]
    line += [DRAFTS, "0", "--max-copy-tokens", "0", "--language-model-only", "--max-model-len", "512"]
    with launch(*line, env=env) as first:
        while not any(hung.iterdir()):
            assert first.process.poll() is None
            time.sleep(0.1)
        first.process.terminate()
        assert first.process.wait(60) == 2
    # The short timeout applies only to the set-up that is left, so a busy machine cannot fail the sound one.
    subprocess.run([*line, "--timeout", "4s"], env=os.environ | env, check=True, timeout=120)
    tried = trials(tmp_path)
    states = {name: trial["state"] for name, trial in tried.items()}
    assert states == {"-tp 2": "failed", "-pp 2": "measured", "-dp 2": "timed out"}
    assert tried["-pp 2"]["known_answers"] == 5
    assert written(tmp_path).engine.pipeline_parallel_size == 2
    for pid in (int(path.name) for path in hung.iterdir()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
