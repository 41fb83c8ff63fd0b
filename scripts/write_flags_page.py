"""Write docs/flags.md from the tables that the parsers are built from."""

from pathlib import Path

from tandem.cli.flags import serve as serve_flags
from tandem.cli.flags import vllm as vllm_flags
from tandem.cli.flags.flag import Flag
from tandem.cli.launch import shown_defaults
from tandem.cli.main import COMMANDS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "flags.md"

OPENING = """\
<!-- Written by scripts/write_flags_page.py. -->
# Commands and flags
"""

SPELLINGS = """\
The rest of this page lists the flags of `tandem serve`, which `plan`, `doctor` and `tune` take too.
Each command has `--help`: `tandem serve --help` also lists vLLM's flags, and `tandem ovms --help` lists OVMS's.

- Underscores may stand for dashes, and any unique prefix for a flag. Every switch has a `--no-` form.
- `32K` is 32,768 tokens, and `32k` is 32,000.
- JSON may be given key by key, without quotes: `--override-generation-config.top_k 20`.
- A path may start with `~` or a variable. `false` turns an optional path off.
- `--config FILE.yaml` reads flags from a file. The command line overrides it, and it overrides the environment.

```yaml
model: Qwen/Qwen3.8-27B-FP8
served-model-name: [qwen, coder]
model-preset:
  quick: {reasoning_effort: none}
```
"""

OTHER_VARIABLES = """\
- `ZE_AFFINITY_MASK`, `ONEAPI_DEVICE_SELECTOR`, `CUDA_VISIBLE_DEVICES`: Limit the cards
- `HF_TOKEN`, `HF_HOME`, `HF_ENDPOINT`: Read by the hub's client
- `TANDEM_CACHE_DIR`: Where start-up results and faults are kept
- `TANDEM_TORCH`, `TANDEM_VENV`: The PyTorch build (xpu, cuda or cpu) and the folder that `run.py` installs
"""


def flag_line(flag: Flag, default: str | None) -> str:
    spelling = f"{', '.join(flag.names)} {flag.placeholder}".strip()
    text = f"{flag.help}. Default: {default}" if default else flag.help
    return f"- `{spelling}`: {text}\n"


def render() -> str:
    defaults = shown_defaults()
    commands = "".join(f"- `{name}`: {summary}\n" for name, (_, summary) in COMMANDS.items())
    parts = [OPENING, commands, SPELLINGS]
    for title, flags in serve_flags.GROUPS.items():
        parts += [f"## {title}\n", "".join(flag_line(flag, defaults.get(flag.name)) for flag in flags)]
    variables = "".join(f"- `{name}`: `{flag}`\n" for name, (flag, _) in vllm_flags.ENVIRONMENT.items())
    parts += ["## Environment\n", variables + OTHER_VARIABLES]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
