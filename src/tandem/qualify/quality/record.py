"""Asks a server for the log-probabilities of a text, and stores them with the text.

A later server scores the stored token ids, so it needs neither the first server nor the user's files. The requests are
vLLM's: POST /tokenize, and `prompt_logprobs` on /completions.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tandem.errors import TandemError
from tandem.files import write_atomically
from tandem.qualify.client import LONG_WAIT, Endpoint
from tandem.qualify.quality.texts import Text
from tandem.qualify.reply import RAW, error_message
from tandem.qualify.reports import formats
from tandem.qualify.server import ServerFacts, describe

RECORD_NAME = "quality-record.json"
_KIND = "quality-record"
TOP_TOKENS = 20
"""The most log-probabilities that Tandem, and vLLM by default, give for one position."""
_SMALLEST_SHARE = 1024
"""Tokens taken from a file, however many files there are. Shorter pieces would test only the openings of files."""
_CHARACTERS_PER_TOKEN = 8
"""More than real text has. Only this much of a long file is sent to be tokenized."""
_TOKENIZER_PROBE = "Tokenizers differ: naïve café, 你好，世界, Привет, こんにちは 🙂\n\tx[12345] += 0.5  # done"

T = TypeVar("T")


class Source(msgspec.Struct):
    """The opening of one file. `tokens` are the first tokens of `text`, as many as were scored."""

    name: str
    text: str
    tokens: list[int]


class Corpus(msgspec.Struct):
    """The tokens to score. The sources are joined, and cut into passages that are each sent as one prompt."""

    sources: list[Source]
    passage_tokens: int
    prefix: list[int]
    """The tokens that the tokenizer puts before every prompt, such as Llama's BOS."""
    probe: Source
    """A text in several scripts, which tells apart tokenizers that agree on the sources."""
    files_left_out: int

    @property
    def tokens(self) -> list[int]:
        return [token for source in self.sources for token in source.tokens]

    def passages(self) -> list[range]:
        """Return each passage's indices in `tokens`. A passage's first token has no context, and is not scored."""
        total = len(self.tokens)
        starts = range(0, total - 1, self.passage_tokens)
        return [range(start, min(start + self.passage_tokens, total)) for start in starts]


class Position(msgspec.Struct, array_like=True):
    """What a server predicted for one token of the corpus."""

    index: int
    """In `Corpus.tokens`."""
    logprob: float
    """Of the token that the text has here."""
    top: dict[int, float]
    """The log-probabilities of the likeliest tokens, and of the text's token."""

    @property
    def likeliest(self) -> int:
        """Equal log-probabilities go to the lower id, so that the order in a reply does not matter."""
        return max(self.top, key=lambda token: (self.top[token], -token))


class Record(msgspec.Struct):
    """One server's predictions for a corpus."""

    server: ServerFacts
    corpus: Corpus
    positions: list[Position]
    names: dict[int, str]
    """The text of each token id that occurs in `positions`."""


class _Tokenized(msgspec.Struct):
    """The reply of /tokenize."""

    tokens: list[int]


class _Logprob(msgspec.Struct, gc=False):
    """One entry of `prompt_logprobs`."""

    logprob: float
    decoded_token: str | None = None


class _Choice(msgspec.Struct):
    """A choice of /completions. Its first entry of `prompt_logprobs` is null."""

    prompt_logprobs: list[dict[int, _Logprob] | None]


class _Completion(msgspec.Struct):
    """The reply of /completions."""

    choices: tuple[_Choice]


def save_record(folder: Path, record: Record) -> None:
    """Write the record without indentation, since it holds about forty numbers for each token."""
    write_atomically(folder / RECORD_NAME, json.dumps(formats.header(_KIND) | msgspec.to_builtins(record)))


def load_record(folder: Path) -> Record:
    path = folder / RECORD_NAME if folder.is_dir() else folder
    if not path.exists():
        raise TandemError(f"{folder} holds no record. Give --against the --out folder of an earlier tandem quality.")
    record = formats.load(path, _KIND, Record)
    whole = record.corpus.passage_tokens > 1 and record.positions and all(each.top for each in record.positions)
    if not whole or [each.index for each in record.positions] != [i for p in record.corpus.passages() for i in p[1:]]:
        raise TandemError(f"{path} is damaged: its log-probabilities do not match its text. Record it again.")
    return record


async def record_texts(
    endpoint: Endpoint, texts: Sequence[Text], tokens: int, context: int, say: Callable[[str], None]
) -> Record:
    """Score up to `tokens` tokens, shared evenly among the texts, in passages of up to `context` tokens."""
    server = await describe(endpoint)
    probe = Source("probe", _TOKENIZER_PROBE, await _tokenize(endpoint, _TOKENIZER_PROBE))
    framed = await _tokenize(endpoint, _TOKENIZER_PROBE, special_tokens=True)
    prefix = framed[: framed.index(probe.tokens[0])] if probe.tokens[0] in framed else []
    if server.max_context:
        context = min(context, server.max_context - len(prefix) - 1)
    sources: list[Source] = []
    # Short texts go first, so that the longer texts get the part of their shares that the short ones cannot fill.
    enough_for_all = len(texts) * _SMALLEST_SHARE <= tokens
    for text in sorted(texts, key=lambda text: len(text.content)) if enough_for_all else texts:
        if tokens <= 0:
            break
        share = min(tokens, max(_SMALLEST_SHARE, tokens // (len(texts) - len(sources))))
        opening = text.content[: share * _CHARACTERS_PER_TOKEN]
        sources.append(Source(text.name, opening, (await _tokenize(endpoint, opening))[:share]))
        tokens -= len(sources[-1].tokens)
    corpus = Corpus(sources, context, prefix, probe, files_left_out=len(texts) - len(sources))
    if context < 2 or not corpus.passages():
        raise TandemError("There is only one token to score. Give --files more text.")
    return await _score(endpoint, server, corpus, say)


async def record_again(endpoint: Endpoint, earlier: Record, say: Callable[[str], None]) -> Record:
    """Score an earlier record's corpus. Raises TandemError if the tokenizer differs or the context is short."""
    server, corpus = await describe(endpoint), earlier.corpus
    for source in (corpus.probe, *corpus.sources):
        if (await _tokenize(endpoint, source.text))[: len(source.tokens)] != source.tokens:
            raise TandemError(
                f"This server's tokenizer is not that of the record, which is of {earlier.server.identity.get('model')}"
                ". Log-probabilities of different tokens cannot be compared. Record a model with the same tokenizer."
            )
    needed = len(corpus.prefix) + len(corpus.passages()[0]) + 1
    if server.max_context and needed > server.max_context:
        raise TandemError(
            f"The record needs {needed:,} tokens of context and this server has {server.max_context:,}. "
            "Raise the server's --max-model-len, or record again with a lower --context."
        )
    return await _score(endpoint, server, corpus, say)


async def _score(endpoint: Endpoint, server: ServerFacts, corpus: Corpus, say: Callable[[str], None]) -> Record:
    record, tokens, passages = Record(server, corpus, [], {}), corpus.tokens, corpus.passages()
    lack = "vLLM's prompt_logprobs on /completions"
    for number, passage in enumerate(passages, 1):
        say(f"{endpoint.base}: scoring passage {number} of {len(passages)}, {len(passage):,} tokens")
        prompt = corpus.prefix + tokens[passage.start : passage.stop]
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "prompt_logprobs": TOP_TOKENS}
        reply = await _ask(endpoint, endpoint.base + RAW, body, _Completion, lack)
        entries = reply.choices[0].prompt_logprobs
        if len(entries) != len(prompt):
            raise TandemError(f"The server gave {len(entries):,} prompt_logprobs for {len(prompt):,} tokens.")
        for index, entry in zip(passage[1:], entries[len(corpus.prefix) + 1 :], strict=True):
            if not entry or tokens[index] not in entry:
                raise TandemError("The server's prompt_logprobs leave out some of the prompt's own tokens.")
            top = {token: round(each.logprob, 6) for token, each in entry.items()}
            record.positions.append(Position(index, top[tokens[index]], top))
            record.names |= {token: each.decoded_token for token, each in entry.items() if each.decoded_token}
    return record


async def _tokenize(endpoint: Endpoint, text: str, special_tokens: bool = False) -> list[int]:
    body = {"prompt": text, "add_special_tokens": special_tokens}
    tokens = (await _ask(endpoint, endpoint.root + "/tokenize", body, _Tokenized, "vLLM's POST /tokenize")).tokens
    if not tokens:  # llama.cpp has a route of this name, which reads another field.
        raise TandemError(_lacks("vLLM's POST /tokenize", "it returned no tokens"))
    return tokens


async def _ask(endpoint: Endpoint, url: str, body: dict[str, Any], shape: type[T], feature: str) -> T:
    response = await endpoint.post(url, {"model": endpoint.model} | body, LONG_WAIT)
    if response.is_success:
        try:
            return msgspec.json.decode(response.content, type=shape)
        except msgspec.DecodeError as error:
            detail = error_message(response.content) if b'"error"' in response.content[:1000] else str(error)
            raise TandemError(_lacks(feature, detail)) from None
    detail = f"HTTP {response.status_code}: {error_message(response.content)}"
    if response.is_server_error and response.status_code != 501:
        raise TandemError(f"The server failed ({detail}). Read its log; a lower --context needs less memory.")
    raise TandemError(_lacks(feature, detail))


def _lacks(feature: str, detail: str) -> str:
    return f"tandem quality needs {feature}, which this server did not provide ({detail}). Tandem and vLLM have it."
