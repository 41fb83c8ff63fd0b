"""Gives llguidance the model's vocabulary."""

from collections.abc import Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from tandem.chat.tokenizer import Tokenizer

VALUE_END = "\n</parameter>\n"
INNER_OPENING = r"<parameter[= ][ -;=?-~]{0,200}>"
"""A line of a value that matches this regex opens a parameter inside the value, which the next VALUE_END closes."""

# llguidance allows a whole slice of the vocabulary at once where any text of the slice's kind may follow. Its own
# slices are for JSON strings; these are for the raw strings of XML calls.
_RAW_STRING_SLICES = ["(?s:.{1,30})", "(?s:.{1,200})"]


class GrammarVocabulary:
    """The model's tokens as a grammar sees them.

    Every control token except the end tokens counts as the text that it spells, so prose and values may contain the
    token. A grammar marks the structure of a call with private tokens, which `Matcher` feeds to llguidance.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: Sequence[int]) -> None:
        controls = {name: token for name, token in tokenizer.control_ids.items() if token < vocab_size}
        self.call_start, self.call_end = controls.get("<tool_call>"), controls.get("</tool_call>")
        self.mask_bytes = -(-vocab_size // 32) * 4
        # The private tokens have ids past the mask, so no model can sample them. `never` is never fed.
        private = range(8 * self.mask_bytes, 8 * self.mask_bytes + 4)
        self.after_value, self.never, self.opens_call, self.closes_call = private
        self.ends = tuple(ends)
        self._tokenizer = tokenizer

        # These are what TokenizerWrapper reads. To llguidance, the byte 0xFF opens a special token.
        self.tokens = [
            text if (text := tokenizer.token_bytes(token)) != b"\xff" else b"" for token in range(vocab_size)
        ]
        self.tokens += [b""] * (private.start - vocab_size)
        self.tokens += [b"<after_value>", b"<never>", b"<opens_call>", b"<closes_call>"]
        self.special_token_ids = [*ends, *private]
        self.eos_token_id, self.bos_token_id = (*ends, self.never)[0], None
        slices = LLTokenizer.general_slices() + _RAW_STRING_SLICES
        self.compiled = LLTokenizer(TokenizerWrapper(self), eos_token=list(ends) or None, slices=slices)

        self.completing: dict[bytes, list[int]] = {}
        """Maps each prefix of VALUE_END to the tokens that complete VALUE_END after that prefix."""
        end = VALUE_END.encode()
        for token, text in enumerate(self.tokens):
            if b"\n" not in text:
                continue
            if end in text:
                self.completing.setdefault(b"", []).append(token)
            for cut in range(1, len(end)):
                if text.startswith(end[cut:]):
                    self.completing.setdefault(end[:cut], []).append(token)

    def __call__(self, forced: bytes) -> list[int]:
        """Tokenize text that a grammar forces. llguidance calls this method.

        The tokenizer's usual tokens are preferred. If the tokenizer would normalise the text, greedy tokens keep the
        text exact.
        """
        tokenizer, text = self._tokenizer, forced.decode()
        tokens, _ = tokenizer.encode_rendered(tokenizer.escaper.escape(text), (), None)
        if b"".join(map(tokenizer.token_bytes, tokens)) == forced:
            return tokens
        return list(tokenizer.vocabulary.greedy_tokenize(text))
