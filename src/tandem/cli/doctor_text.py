"""The report of `tandem doctor` as plain text."""

from collections.abc import Iterator
from typing import Any

import msgspec

from tandem.cli.shell import tandem_command
from tandem.contracts.tensor_spec import GIB
from tandem.placement.link_probe import LinkResult

_PATHS = {"memory": "reads its memory", "from_host": "from the host", "to_host": "to the host"}


def as_text(report: dict[str, Any]) -> str:
    engine, machine = report["engine"] or {}, report["machine"]
    sections = {
        "Launch": [tandem_command(report["launch_arguments"])],
        "Machine": [
            f"{machine['cores']} cores, {machine['memory_bytes'] / GIB:.0f} GiB of RAM",
            ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        ],
        "Environment": [f"{name}={value}" for name, value in report["environment"].items()],
        "Cards": [line for card in report["cards"] for line in _card(card)],
        "Links": [_link(**link) for link in report["links"]],
        "Layout": list(_layout(engine)) if engine else [],
        "Kernels": [f"{operation}: {choice}" for operation, choice in engine.get("kernels", {}).items()],
        "Proofs": [_proof(**proof) for proof in engine.get("proofs", [])],
        "Left out after a crash or a hang": [f"{test}: {why}" for test, why in engine.get("banned", {}).items()],
    }
    blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
    if answer := report["answer"]:
        verdict = (
            f"The model can be served. A test request of {answer['prompt_tokens']} tokens got "
            f"{answer['output_tokens']} more in {answer['seconds']:.2f} s."
        )
    else:
        verdict = f"The model cannot be served. {report['error']}"
    return "\n\n".join([*blocks, verdict])


def _card(card: dict[str, Any]) -> Iterator[str]:
    driver = f", driver {card['driver']}" if card["driver"] else ""
    mask = "".join(f", {name}={value}" for name, value in card["mask"].items() if value)
    yield f"{card['device']}: {card['name']}, {card['memory_bytes'] / GIB:.1f} GiB{driver}{mask}"
    rates = ", ".join(f"{_PATHS[path]} at {rate} GB/s" for path, rate in card["gigabytes_per_second"].items())
    yield f"  {rates or 'the measurement ' + str(card['trouble'])}"


def _link(link: str, name: str, **link_result: Any) -> str:
    proof = msgspec.convert(link_result, LinkResult).check_result(name)
    return _proof(proof.subject, proof.passed, proof.detail, proof.remembered)


def _proof(subject: str, passed: bool, detail: str, remembered: bool) -> str:
    return f"{'pass' if passed else 'FAIL'}  {subject}: {detail}{' (remembered)' if remembered and passed else ''}"


def _layout(engine: dict[str, Any]) -> Iterator[str]:
    yield engine["reason"]
    for rank in engine["ranks"]:
        yield (
            f"rank {rank['rank']} on {rank['device']}: layers {rank['layers'][0]}-{rank['layers'][-1]}, "
            f"{rank['weight_bytes'] / GIB:.2f} GiB of weights, {rank['memory_bytes'] / GIB:.2f} GiB in all "
            f"({rank['planned_bytes'] / GIB:.2f} planned), {rank['graphs']} graphs"
        )
    capacity = engine["capacity"]
    yield (
        f"{engine['dtype']}, context of {capacity['max_model_len']:,} tokens, KV cache of "
        f"{capacity['kv_cache_tokens']:,}, {capacity['max_num_seqs']} sequences"
    )
