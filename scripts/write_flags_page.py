"""Write docs/flags.md from the tables that the parsers are built from."""

from collections.abc import Iterable
from pathlib import Path

from tandem.cli.flags import plan as plan_flags
from tandem.cli.flags import serve as serve_flags
from tandem.cli.flags import vllm as vllm_flags
from tandem.cli.flags.flag import Flag
from tandem.cli.launch import shown_defaults
from tandem.cli.main import COMMANDS
from tandem.cli.ovms import flags as ovms_flags

PAGE = Path(__file__).resolve().parents[1] / "docs" / "flags.md"

OPENING = """\
<!-- Written by scripts/write_flags_page.py. -->
# Commands and flags

Run a command as `tandem COMMAND`, or as `python run.py COMMAND` from a clone. Each has `--help`.
"""

SPELLINGS = """\
## tandem serve

`tandem serve MODEL [flags]`. `tandem plan` and `tandem doctor` take the same flags.

- Underscores may stand for dashes, and a flag may be cut to any unique prefix: `--gpu_memory_util 0.9`.
- Every switch has a `--no-` form, such as `--no-enable-prefix-caching` and `--no-fp8-activations`.
- Token counts take a suffix: `32K` is 32,768 and `32k` is 32,000.
- A JSON value may be given key by key, which needs no quotes in any shell: `--override-generation-config.top_k 20`.
- A JSON key that is misspelt or misplaced is refused. The log names each key and flag that changes nothing.
- A path may start with `~` or an environment variable. `false` turns an optional path off.
- `--config FILE.yaml` reads flags from a file. The command line wins over it, and it wins over the environment.

```yaml
model: Qwen/Qwen3.8-27B-FP8
tensor-parallel-size: 2
served-model-name: [qwen, coder]
enable-prefix-caching: true
override-generation-config: {temperature: 0.6}
```
"""

PLAN = """\
`tandem plan Qwen/Qwen3.8-27B-FP8 --card-memory 32,32` prints each card's layers, weights, state and KV cache, the host
RAM, and the speed that memory bandwidth allows. It fetches no weights. When the model cannot fit, it exits with 1 and
says what would.
"""


def table(heads: tuple[str, str], rows: Iterable[tuple[str, str]]) -> str:
    lines = [heads, ("---", "---"), *rows]
    return "".join("| " + " | ".join(cell.replace("<", "&lt;") for cell in line) + " |\n" for line in lines)


def flag_table(flags: Iterable[Flag], meaning: str = "Meaning") -> str:
    """Flags with one explanation share a row."""
    defaults = shown_defaults()
    rows: dict[str, list[str]] = {}
    for flag in flags:
        default = defaults.get(flag.name) if any(flag in group for group in serve_flags.GROUPS.values()) else ""
        spelling = f"{', '.join(flag.names)} {flag.placeholder}".strip()
        rows.setdefault(flag.help + (f". Default: {default}" if default else ""), []).append(f"`{spelling}`")
    return table(("Flag", meaning), [(", ".join(names), text) for text, names in rows.items()])


def render() -> str:
    parts = [OPENING, table(("Command", "Purpose"), [(f"`{name}`", row[1]) for name, row in COMMANDS.items()])]
    parts.append(SPELLINGS)
    for title, flags in serve_flags.GROUPS.items():
        parts += [f"### {title}\n", flag_table(flags)]
    variables = [(f"`{name}`", f"Stands for `{flag}`") for name, (flag, _) in vllm_flags.ENVIRONMENT.items()]
    variables += [
        ("`ZE_AFFINITY_MASK`, `ONEAPI_DEVICE_SELECTOR`, `CUDA_VISIBLE_DEVICES`", "Limit the cards that Tandem sees"),
        ("`HF_TOKEN`, `HF_HOME`, `HF_ENDPOINT`", "Read by the hub's client"),
        ("`TANDEM_CACHE_DIR`", "Where start-up results are remembered"),
        ("`TANDEM_TORCH`, `TANDEM_VENV`", "For `run.py`: the PyTorch build (xpu, cuda or cpu), and where to install"),
    ]
    parts += ["### Environment\n", table(("Variable", "Meaning"), variables)]
    parts += ["## tandem plan\n", PLAN, flag_table(plan_flags.FLAGS)]
    parts += ["## vLLM's other flags\n", "### Translated\n", flag_table(vllm_flags.TRANSLATED, "Effect")]
    parts += ["### Unnecessary, and named once in the log\n", flag_table(vllm_flags.UNNEEDED, "Why")]
    parts += ["### Refused\n", flag_table(vllm_flags.REFUSED, "Instead")]
    parts += ["## tandem ovms\n", "Flags of `tandem serve` that OVMS lacks may be added to these.\n"]
    parts.append(flag_table((*ovms_flags.MODEL, *ovms_flags.SERVER, *ovms_flags.GENERATION, *ovms_flags.DRAFT)))
    parts += ["### Unnecessary, and named once in the log\n", flag_table(ovms_flags.UNNEEDED, "Why")]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
