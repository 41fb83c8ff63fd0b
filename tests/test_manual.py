"""The manual is short, and its commands, links and quoted messages are true."""

import argparse
import ast
import functools
import importlib
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import run
from scripts import write_flags_page
from tandem.cli.flags.parser import FlagParser
from tandem.cli.launch import launch_parser, parse_launch, read_value
from tandem.cli.main import COMMANDS, UsageError, main
from tandem.cli.ovms.command import ovms_parser

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
NOT_FOR_USERS = {"CHANGELOG.md", "CONTRIBUTING.md", "architecture.md", "development.md"}
USERS_PAGES = [page for page in PAGES if page.name not in NOT_FOR_USERS]
MAX_WORDS = 14_000
SYSTEM_PROGRAMS = {
    "claude",
    "clinfo",
    "cp",
    "docker",
    "echo",
    "journalctl",
    "mkdir",
    "pip",
    "sudo",
    "systemctl",
    "useradd",
}
"""Other people's programs. Their lines are checked for shell syntax, and for what they name of this project."""


def read(path):
    return path.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@functools.cache
def tokens_of(page):
    """Return the page's Markdown tokens, each block followed by its inline tokens."""
    blocks = MarkdownIt("commonmark").enable("table").parse(read(page))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def blocks_of(page, language):
    return [token.content for token in tokens_of(page) if token.type == "fence" and token.info == language]


def commands_of(page):
    """Yield the words of each command in the page's shell blocks, and of each of our commands in its prose."""
    lines = [line for block in blocks_of(page, "sh") for line in re.split(r"\n|&&", block.replace("\\\n", " "))]
    spans = [token.content for token in tokens_of(page) if token.type == "code_inline"]
    lines += [span for span in spans if re.match(r"(tandem \S+|python \S+) ", span)]
    for line in lines:
        if words := shlex.split(line, comments=True):
            yield words[: words.index(">")] if ">" in words else words


def anchors_of(page):
    tokens = tokens_of(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, source):
    path, _, anchor = link.partition("#")
    target = (source.parent / path).resolve() if path else source
    return target.exists() and (not anchor or anchor in anchors_of(target))


class ParsedError(Exception):
    """Stops a command once its arguments have been parsed, and carries the parser."""


def parser_of(entry_point):
    """Return the parser that `entry_point` builds, without running the command."""

    def stop(parser, *args, **kwargs):
        raise ParsedError(parser)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ParsedError) as stopped:
        patch.setattr(argparse.ArgumentParser, "parse_known_args", stop)
        entry_point()
    return stopped.value.args[0]


@functools.cache
def command_parser(command):
    module, _, function = COMMANDS[command][0].partition(":")
    return parser_of(lambda: getattr(importlib.import_module(f"tandem.cli.{module}"), function)([]))


def parse_tandem(command, *arguments):
    parser = command_parser(command)
    if arguments == ("--help",):
        assert parser.format_help()
    elif command in ("serve", "plan", "doctor", "tune"):
        parse_launch(parser, list(arguments), {}, needs_model=command != "doctor")
    elif isinstance(parser, FlagParser):
        given, options = parser.parse(list(arguments))
        for name, value in given.items():
            read_value(parser.flags[name], value)
        assert command != "connect" or options.client in importlib.import_module("tandem.cli.connect").CLIENTS
    else:
        parser.parse_args(arguments)


def parse_run_py(command, *arguments):
    if command in COMMANDS:
        parse_tandem(command, *arguments)
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "set_up", lambda tests: argparse.Namespace(folder="."))
        patch.setattr(run, "run_tests", lambda arguments: 0)
        patch.setattr(run, "run_tandem", main)
        assert run.main([command, *arguments]) == 0


def check_command(program, *arguments):
    if program == "tandem":
        parse_tandem(*arguments)
    elif program.startswith("python") and arguments[0] == "-m":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", list(arguments[1:]))
            parser_of(importlib.import_module(arguments[1]).main).parse_args(arguments[2:])
    elif program.startswith("python") and arguments[0].endswith("run.py"):
        parse_run_py(*arguments[1:])
    elif program.startswith("python"):
        # tests/e2e/test_router.py runs this script, with such URLs.
        assert arguments[0] == "deploy/router.py"
        assert all(url.startswith("http://") for url in arguments[1:])
    else:
        assert program in SYSTEM_PROGRAMS
        check_names_of_ours(arguments)


def check_names_of_ours(arguments):
    """Check the extras, the PyTorch version and the container's arguments in another program's command."""
    extras = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
    for index, word in enumerate(arguments):
        if word.startswith(".["):
            assert word[2:-1] in extras
        if word.startswith("torch=="):
            assert word == f"torch=={run.TORCH}"
        if word.startswith("tandem:") and arguments[0] == "run":
            parse_tandem("serve", *arguments[index + 1 :])


def test_the_users_pages_are_short():
    words = {name_of(page): len(read(page).split()) for page in USERS_PAGES}
    assert sum(words.values()) <= MAX_WORDS, words


@pytest.mark.parametrize("page", USERS_PAGES, ids=name_of)
def test_every_command_parses(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tuned.yaml").write_text("model: MODEL\n", encoding="utf-8")
    assert {token.info for token in tokens_of(page) if token.type == "fence"} <= {"sh", "yaml", "text"}
    for words in commands_of(page):
        check_command(*words)
    for block in blocks_of(page, "yaml"):
        (tmp_path / "example.yaml").write_text(block, encoding="utf-8")
        parse_tandem("serve", "--config", "example.yaml")
    assert set(re.findall(r"`tandem (\w+)", read(page))) <= set(COMMANDS)
    assert [path for path in re.findall(r"deploy/[\w.-]*\w", read(page)) if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(
    "line",
    [
        "tandem serve MODEL --quantization int3",
        "tandem connect opencode --agent-count 4",
        "tandem bench URL --concurrency many",
        "python run.py serve",
        "python -m benchmarks.cpu --no-such-flag",
    ],
)
def test_a_wrong_command_is_noticed(line):
    with pytest.raises((UsageError, SystemExit)):
        check_command(*line.split())


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("sh"), reason="needs a POSIX shell")
def test_every_shell_block_has_valid_syntax():
    script = "".join(block for page in USERS_PAGES for block in blocks_of(page, "sh"))
    subprocess.run(["sh", "-n"], input=script, text=True, check=True)


def test_every_flag_in_the_prose_exists():
    known = {flag for command in COMMANDS for flag in command_parser(command)._option_string_actions}
    of_other_programs = {"--awq", "--lora-correction", "--cap-add", "--format", "--gpus", "--ipc", "--shm-size"}
    spans = [token.content for page in USERS_PAGES for token in tokens_of(page) if token.type == "code_inline"]
    named = {flag for span in spans if span.startswith("-") for flag in re.findall(r"--\w[\w-]*", span)}
    assert named - known - of_other_programs == {"--no-"}  # The flags page names this prefix.


def test_every_link_and_anchor_resolves():
    broken = []
    for page in PAGES:
        links = [token.attrs.get("href") or token.attrs.get("src") for token in tokens_of(page)]
        broken += [(name_of(page), link) for link in links if link and "://" not in link and not resolves(link, page)]
    assert broken == []


@pytest.mark.parametrize("page", USERS_PAGES, ids=name_of)
def test_no_two_headings_share_an_anchor(page):
    assert len(anchors_of(page)) == len([token for token in tokens_of(page) if token.type == "heading_open"])


def test_the_readme_links_to_every_users_page():
    readme = read(ROOT / "README.md")
    assert [name_of(page) for page in USERS_PAGES if f"({name_of(page)})" not in readme] == ["README.md"]


def test_every_page_that_the_source_names_exists():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("scripts/**/*.py"), *ROOT.glob("deploy/*"), ROOT / "run.py"]
    links = {link for file in files if file.is_file() for link in re.findall(r"docs/\w+\.md(?:#[\w-]+)?", read(file))}
    assert "docs/performance.md#lossy-options" in links
    assert [link for link in links if not resolves(link, ROOT / "README.md")] == []


def test_troubleshooting_quotes_real_messages():
    quotes = re.findall(r'\*\*"(.+?)"\*\*', read(ROOT / "docs" / "troubleshooting.md"))
    nodes = (node for file in ROOT.glob("src/**/*.py") for node in ast.walk(ast.parse(read(file))))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in strings] == []


def test_the_flags_page_matches_the_parsers():
    assert read(write_flags_page.PAGE) == write_flags_page.render(), "run scripts/write_flags_page.py"


def test_help_shows_every_flag_of_vllm_and_ovms():
    serve, ovms = launch_parser("tandem serve", ""), ovms_parser()
    shown = set(re.findall(r"--[\w-]+", serve.format_help() + ovms.format_help()))
    assert {*serve.flags, *ovms.flags} - shown == set()
