"""Every check that needs a card, side by side on one card, as a table. Exits with 1 if any fails.

REFERENCE is a folder with conformance.py, models/ (the miniatures and cases.json) and qwen3.8-27b/fp8. A check
whose files are absent is SKIPPED, so the set can run in parts on a machine that has only some of the miniatures.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks.support import client, full_size
from benchmarks.support.logprob_error import compare
from benchmarks.support.table import Table, run_apart
from tandem.contracts.request import Logprobs
from tandem.host.probe_cache import CACHE_VARIABLE
from tests.support import acceptance
from tests.support.planting import plant
from tests.support.server import serve

Verdict = tuple[bool | None, str]
"""None: a measurement, with nothing to pass."""

LAYOUTS = {"one rank": (), "TP2": ("-tp", "2"), "PP2": ("-pp", "2")}
WIDER_LAYOUTS = {"TP2xPP2": ("-tp", "2", "-pp", "2"), "two copies": ("--data-parallel-size", "2")}
"""For one dense miniature, one mixture of experts and one GGUF file."""
LINK_LAYOUTS = {
    **{
        f"{name} over {link}": (*(LAYOUTS | WIDER_LAYOUTS)[name], "--link", link)
        for name in ("TP2", "TP2xPP2")
        for link in ("shm-polling", "shm-staged", "gloo")
    },
    **{f"PP2 over {link}": ("-pp", "2", "--link", link) for link in ("shm-polling", "gloo")},
}
"""For one miniature only. The other layouts take `shm`, since their ranks share a card."""
FP8, MOE_FP8, TOWER = "mini-fp8", "mini-moe-fp8", "gguf/mmproj-mini-F16.gguf"
MODELS = {
    "mini-fp8": ("text,reasoning,tools,vision", "mini-fp8"),
    "mini-bf16": ("text,vision", "mini-bf16"),
    "mini-int8-ov": ("text,vision", "mini-int8-ov"),
    "mini-int4-ov": ("text", "mini-int4-ov"),
    "mini-awq-int4": ("text", "mini-awq-int4"),
    "mini-gptq-int4": ("text", "mini-gptq-int4"),
    "mini-ct-int4": ("text", "mini-ct-int4"),
    "on-load FP8": ("text", "mini-bf16", "--quantization", "fp8"),
    "on-load INT8": ("text", "mini-bf16", "--quantization", "int8"),
    "GGUF UD-Q4_K_XL": ("text,vision", "gguf/mini-UD-Q4_K_XL.gguf"),
    "GGUF Q4_0": ("text,vision", "gguf/mini-Q4_0.gguf"),
    "GGUF MoE Q4_K_M": ("text", "gguf/mini-moe-Q4_K_M.gguf"),
    "MoE FP8": ("text,reasoning,tools,vision", "mini-moe-fp8"),
    "MoE bf16": ("text,vision", "mini-moe-bf16"),
    "MoE GPTQ": ("text", "mini-moe-gptq-int4"),
    "MoE in float32": ("logprobs", "mini-moe-bf16", "--dtype", "float32"),
}
"""The groups of known answers, the miniature, and more flags. The known log-probabilities hold only in float32."""
BROKEN = {op: (op,) for op in ("fused_add_rms_norm", "rope_and_cache", "recurrent_delta", "sample")} | {
    "decode attention": ("decode_attention", "mtp_attention"),
    "prefill kernels": ("prefill_attention", "split_prefill_attention", "chunked_delta", "gated_norm"),
    "small kernels": ("swiglu", "prepare_decode", "accept_drafts"),
}
STRESS = {
    "two copies": (FP8, "two copies", 22_000, 8),
    "one rank": (FP8, "one rank", 1500, 2),
    "TP2": (FP8, "TP2", 600, 2),
    "DFlash2": (FP8, "one rank", 1500, 2),
    "MoE, one rank": (MOE_FP8, "one rank", 1500, 2),
    "MoE, TP2": (MOE_FP8, "TP2", 600, 2),
}
"""The miniature, the layout, the requests and the faults."""
INVARIANT_ROWS = 16
SCREENED_POSITIONS = 250_000
SMALL = ("--kv-cache-tokens", "8192", "--max-num-seqs", "6", "--max-num-batched-tokens", "512")


class Check(NamedTuple):
    """One row of the table."""

    run: Callable[[], Verdict]
    needs: tuple[Path, ...]


class Checks:
    """Builds and runs the checks for one card."""

    def __init__(self, reference: Path, device: str, scratch: Path) -> None:
        self._reference, self._device, self._scratch = reference, device, scratch
        self._models = reference / "models"

    def all(self) -> dict[str, Check]:
        """Return the checks by name. The slowest come first, so that none of them runs alone at the end."""
        fp8, shape = (self._models / FP8,), (self._reference / "qwen3.8-27b/fp8",)
        dflash = (*fp8, self._models / "mini-dflash2")
        # On one card a polled exchange takes a whole time slice.
        checks = {f"Text, {FP8}, {name}": self._answers(FP8, name, "text") for name in LINK_LAYOUTS if "poll" in name}
        checks["A million polled exchanges"] = Check(self.polling_soak, ())
        for name, (folder, *_) in STRESS.items():
            needs = dflash if name == "DFlash2" else (self._models / folder,)
            checks[f"Stress, {name}"] = Check(partial(self.stress, name), needs)
        checks["Full-size checkpoint from disk"] = Check(self.full_size, shape)
        for folder in (FP8, MOE_FP8):
            model = self._models / folder
            checks[f"Screening changes no token, {folder}"] = Check(partial(self.screened_tokens, model), (model,))
        for layout in ("TP2", "one rank"):
            checks[f"Same seed, same text, {layout}"] = Check(partial(self.same_text, layout), fp8)
            checks[f"Intel profile, {layout}"] = self._answers(FP8, layout, planted="use_intel_profile()")
            checks[f"Screening, {layout}"] = Check(partial(self.screening, layout), fp8)
            checks[f"DFlash2: known answers and acceptance, {layout}"] = Check(partial(self.dflash, layout), dflash)
        checks["Log-probability error of the 16-bit all-reduce"] = Check(self.wire_precision, fp8)
        checks |= {f"Text, {FP8}, {name}": self._answers(FP8, name, "text") for name in LINK_LAYOUTS}
        for name in (FP8, "MoE FP8", "GGUF UD-Q4_K_XL"):
            checks |= {f"Text, {name}, {layout}": self._answers(name, layout, "text") for layout in WIDER_LAYOUTS}
        for layout in ("TP2", "PP2", "one rank"):
            checks |= {f"Known answers, {name}, {layout}": self._answers(name, layout) for name in MODELS}
        for form in ("fp8", "int8", "int4"):
            checks[f"Same logits in any step, {form}"] = Check(partial(self.invariance, form), shape)
        for name, ops in BROKEN.items():
            checks[f"Text without Triton's {name}"] = self._answers(FP8, "one rank", "text", f"break_kernels{ops!r}")
        checks["MoE Intel profile"] = self._answers("MoE FP8", "one rank", "text", "use_intel_profile()")
        checks["MoE text without Triton's experts"] = self._answers(
            "MoE FP8", "one rank", "text", "break_moe_kernels()"
        )
        checks["Log-probability error of lossy options"] = Check(self.precision, fp8)
        return checks

    def _answers(self, name: str, layout: str, only: str = "", planted: str = "") -> Check:
        groups, folder, *_ = MODELS[name]
        needs = [folder, TOWER] if folder.endswith(".gguf") and "vision" in (only or groups) else [folder]
        return Check(partial(self.conformance, name, layout, only, planted), tuple(self._models / one for one in needs))

    def _cases(self, folder: str) -> Path:
        return self._models / ("cases-moe.json" if "moe" in folder else "cases.json")

    def conformance(self, name: str, layout: str, only: str = "", planted: str = "", more: tuple = ()) -> Verdict:
        """`planted` is a call in benchmarks.support.profiles that every worker makes first."""
        groups, folder, *flags = MODELS[name]
        groups, scratch = only or groups, tempfile.mkdtemp(dir=self._scratch)
        flags += [*self._layout(layout), *(more or ("--num-speculative-tokens", "3")), *SMALL]
        environment = {}
        if planted:  # Other checks must not recall the kernels that it chooses.
            environment = plant(scratch, f"from benchmarks.support import profiles\nprofiles.{planted}")
            environment[CACHE_VARIABLE] = scratch
        with serve(self._models / folder, *flags, env=environment) as server:
            command = [sys.executable, self._reference / "conformance.py", f"{server.url}/v1", "--groups", groups]
            done = subprocess.run([*command, "--cases", self._cases(folder)], capture_output=True, text=True)
            status = client.status(server.url)
            accepted = client.counter(server.url, "vllm:spec_decode_num_accepted_tokens_total")
        failed = [proof for proof in status["proofs"] if not proof["passed"]]
        problems = [f"{proof['subject']}: {proof['detail']}" for proof in failed if "on purpose" not in proof["detail"]]
        if planted.startswith("break") and not failed:
            problems.append("nothing was broken")
        if self._device != "cpu" and not all(rank["graphs"] for rank in status["ranks"]):
            problems.append("a rank has no graphs")
        if status["restarts"]:
            problems.append(f"{status['restarts']} restarts")
        if "text" in groups and not accepted:
            problems.append("no draft was accepted")
        report = "; ".join([*(done.stdout + done.stderr).strip().splitlines()[-2:], *problems[:2]])
        return not (done.returncode or problems), f"{report} ({groups}); {accepted} drafts accepted"

    def screening(self, layout: str) -> Verdict:
        return self.conformance(FP8, layout, "text", more=("--num-speculative-tokens", "3", "--screen-head"))

    def screened_tokens(self, model: Path) -> Verdict:
        counts = run_apart("screening", model, "--device", self._device, "--positions", SCREENED_POSITIONS)
        same = not (counts["changed_tokens"] or counts["positions_with_other_best_logits"])
        return same, "; ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())

    def dflash(self, layout: str) -> Verdict:
        flags = (*self._dflash_flags, "--max-copy-tokens", "0", "--dtype", "float16")
        passed, report = self.conformance("mini-fp8", layout, more=flags)
        cases = json.loads((self._models / "mini-dflash2/acceptance.json").read_text(encoding="utf-8"))
        with serve(self._models / "mini-fp8", *self._layout(layout), *flags, *SMALL) as server:
            found = [acceptance.ask(server.url, case) for case in cases]
        rate = sum(one.tokens for one in found) / sum(one.rounds for one in found)
        right = sum(case["completion_tokens"] for case in cases) / sum(len(c["accepted_in_each_round"]) for c in cases)
        same = sum(one.text == case["text"] for one, case in zip(found, cases, strict=True))
        figures = f"{rate:.2f} tokens a round against {right:.2f}; rounds {[one.rounds for one in found]}"
        return passed and rate >= 0.95 * right, f"{report}; {figures}; {same} of {len(cases)} texts the same"

    def same_text(self, layout: str) -> Verdict:
        """Log-probabilities too, bit for bit: equal text alone could be luck."""
        story = {"messages": [{"role": "user", "content": "Tell me a story about the fox."}], "max_tokens": 150}
        story |= {"temperature": 1.2, "logprobs": True, "ignore_eos": True}
        answers, gemms = [], []
        for drafts, clients in (("0", 1), ("3", 2)):
            flags = [*self._layout(layout), "--num-speculative-tokens", drafts, *SMALL]
            with serve(self._models / "mini-fp8", *flags) as server, ThreadPoolExecutor(clients) as pool:
                ask = partial(httpx.post, f"{server.url}/v1/chat/completions", timeout=300)
                ask(json=story)
                replies = pool.map(lambda seed, ask=ask: ask(json=story | {"seed": seed}), range(8))
                answers.append([reply.json()["choices"][0]["logprobs"]["content"] for reply in replies])
                gemms.append(httpx.get(f"{server.url}/status").json()["kernels"]["decode fp8_block gemm"])
        same = sum(plain == drafted for plain, drafted in zip(*answers, strict=True))
        varied = len({json.dumps(answer) for answer in answers[0]}) > 1
        return same == 8 and varied, f"{same} of 8 seeds equal in tokens and log-probabilities; gemms: {gemms}"

    def invariance(self, quantization: str) -> Verdict:
        """At the 27B's shapes. Its first four layers meet every kernel."""
        config = json.loads((self._reference / "qwen3.8-27b/fp8/config.json").read_text(encoding="utf-8"))
        text, folder = config["text_config"], self._scratch / quantization
        text |= {"num_hidden_layers": 4, "layer_types": text["layer_types"][:4]}
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
        found = run_apart("invariance", folder, "--device", self._device, "--quantization", quantization)
        differing = sorted({shape["rows"] for shape in found if not shape["same"]})
        report = f"{len(found)} shapes of up to {found[-1]['rows']} rows; rows with a difference: {differing or 'none'}"
        return all(rows > INVARIANT_ROWS for rows in differing), report

    def precision(self) -> Verdict:
        path = self._scratch / "texts.json"
        path.write_text(json.dumps(self._texts()), encoding="utf-8")
        found = run_apart("precision", self._models / "mini-fp8", path, "--device", self._device)
        return None, "; ".join(f"{name}: {_errors(errors)}" for name, errors in found.items())

    def wire_precision(self) -> Verdict:
        """TP2 as it is, against TP2 whose all-reduces carry float32."""
        folder, scores = self._scratch / "wire", []
        folder.mkdir()
        exact = "import torch, tandem.model.context as context\ncontext.wire_dtype = lambda dtype: torch.float32"
        flags = ["--devices", f"{self._device},{self._device}", "-tp", "2", "--no-fp8-activations", "--enforce-eager"]
        for environment in ({}, plant(folder, exact)):
            with serve(
                self._models / "mini-fp8", *flags, "--num-speculative-tokens", "0", *SMALL, env=environment
            ) as server:
                body = {"prompt": self._texts(), "echo": True, "max_tokens": 0, "logprobs": 20}
                choices = httpx.post(f"{server.url}/v1/completions", json=body, timeout=300).json()["choices"]
            rows = [row for choice in choices for row in choice["logprobs"]["top_logprobs"] if row]
            scores.append([Logprobs(0.0, tuple(sorted(row.items(), key=lambda item: -item[1]))) for row in rows])
        return None, _errors(compare(*scores))

    def polling_soak(self) -> Verdict:
        found = run_apart("polling_soak", "--device", self._device)
        exact = found["wrong_words"] == 0 and found["counted"] == [found["exchanges"]] * 2
        return (
            exact,
            f"{found['exchanges']:,} exchanges in {found['seconds']:.0f} s, {found['wrong_words']} wrong words",
        )

    def _layout(self, name: str) -> list[str]:
        split = (LAYOUTS | WIDER_LAYOUTS | LINK_LAYOUTS)[name]
        return ["--devices", ",".join([self._device] * 2 ** split.count("2")), *split]

    @property
    def _dflash_flags(self) -> tuple:
        return "--draft-model", self._models / "mini-dflash2", "--num-speculative-tokens", "7"

    def _texts(self) -> list[str]:
        cases = json.loads((self._models / "cases.json").read_text(encoding="utf-8"))
        texts = [_transcript(case) for case in cases if case["group"] == "text" and "messages" in case["body"]]
        return [text for text in texts if len(text) > 250]

    def stress(self, name: str) -> Verdict:
        folder, layout, requests, faults = STRESS[name]
        command = [sys.executable, "scripts/stress.py", self._models / folder, self._cases(folder)]
        command += ["--requests", str(requests), "--kills", str(faults - 1), "--freezes", "1", "--step-timeout", "15"]
        command += ["--clients", "64", "--log", self._scratch / f"{name}.log", "--"]
        command += self._layout(layout)
        command += self._dflash_flags if name == "DFlash2" else ("--num-speculative-tokens", "3")
        command += ["--max-num-seqs", "32", "--kv-cache-tokens", "4096", "--max-num-batched-tokens", "2048"]
        done = subprocess.run(command, capture_output=True, text=True)
        lines = [" ".join(line.split()) for line in done.stdout.splitlines() if line.startswith(("ok", "FAILED"))]
        return done.returncode == 0, "; ".join(lines) or done.stderr[-500:]

    def full_size(self) -> Verdict:
        folder = self._scratch / "full-size"
        full_size.write_checkpoint(self._reference / "qwen3.8-27b/fp8", folder)
        found = {name: full_size.check_load(folder, self._device, LAYOUTS[name][0]) for name in ("PP2", "TP2")}
        return all(ok for ok, _ in found.values()), ". ".join(f"{name}: {text}" for name, (_, text) in found.items())


def _errors(e: dict) -> str:
    return f"mean {e['mean']:.4f}, max {e['max']:.2f}, same best {e['same_best']:.2%} of {e['positions']}"


def _transcript(case: dict) -> str:
    opening = "<think>\n\n</think>\n\n"
    turns = [*case["body"]["messages"], {"role": "assistant", "content": case["expect"]["text"]}]
    return "".join(
        f"<|im_start|>{turn['role']}\n{opening * (turn['role'] == 'assistant')}{turn['content']}<|im_end|>\n"
        for turn in turns
    )


def _attempt(check: Check) -> tuple[str, str, str]:
    """Return the check's result, seconds and detail."""
    if absent := [path for path in check.needs if not path.exists()]:
        return "SKIPPED", "", f"{absent[0]} is absent"
    began = time.perf_counter()
    try:
        passed, detail = check.run()
    except Exception as error:
        passed, detail = False, " ".join(str(error).split())[-400:] or repr(error)
    return {True: "PASS", False: "FAIL", None: "measured"}[passed], f"{time.perf_counter() - began:.0f}", detail


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reference", type=Path, metavar="REFERENCE")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--jobs", type=int, default=max(os.cpu_count() * 3 // 4, 1), help="Checks at a time")
    parser.add_argument("--only", nargs="+", default=[""], help="Checks whose names contain one of these")
    parser.add_argument("--skip", nargs="+", default=[], help="Leave out checks whose names contain one of these")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Otherwise every rank starts a thread for each core.
    table, results = Table("Check", "Result", "Seconds", "Detail"), []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        running = {
            pool.submit(_attempt, check): name
            for name, check in Checks(options.reference, options.device, Path(scratch)).all().items()
            if any(word in name for word in options.only) and not any(word in name for word in options.skip)
        }
        for future in as_completed(running):
            table.row(running[future], *future.result())
            results.append(future.result()[0])
    print(f"\n{dict(Counter(results))}")
    return int("FAIL" in results or set(results) <= {"SKIPPED"})


if __name__ == "__main__":
    sys.exit(main())
