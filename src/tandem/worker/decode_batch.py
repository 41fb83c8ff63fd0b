"""The tensors of one decode shape. They never move, so a graph can be replayed over new contents."""

import numpy as np
import torch
from torch import Tensor

from tandem.contracts.model_config import ModelConfig
from tandem.contracts.request import Logprobs
from tandem.contracts.step import Decode, SeqOutput
from tandem.device.accelerator import Accelerator
from tandem.kernels.metadata import DEVICE_FED, DecodeInput, DecodeMetadata


class DecodeBatch:
    """`sequences` spans, `width` rows apart. The host writes the inputs in one copy and reads the result in one."""

    def __init__(
        self,
        sequences: int,
        width: int,
        depth: int,
        config: ModelConfig,
        dtype: torch.dtype,
        taps: Tensor,
        accelerator: Accelerator,
    ) -> None:
        """`taps` [taps, any rows, hidden] is memory that all shapes share."""
        self.sequences, self.width = sequences, width
        self._accelerator = accelerator
        device, rows = accelerator.device, sequences * width
        self._pitch = sequences + sequences % 2  # keeps every field aligned to 16 bytes
        self._inputs = torch.zeros(self._pitch * (4 + 2 * width), dtype=torch.int64, device=device)
        fields, tokens, self.masked = self._split(self._inputs)
        self.inputs = DecodeInput._make((*fields, tokens))
        self.masks = torch.zeros((rows, -(-config.vocab_size // 32)), dtype=torch.int32, device=device)
        self.index = torch.arange(sequences, device=device)
        self.offset = self.index * width

        self.recv_hidden = torch.zeros((rows, config.hidden_size), dtype=torch.float32, device=device)
        self.hidden_out = torch.zeros_like(self.recv_hidden, dtype=dtype)
        """The final hidden states on the last stage; before it, the residual stream."""
        self.taps = taps.view(-1)[: len(taps) * rows * config.hidden_size].view(len(taps), rows, config.hidden_size)
        scratch = torch.zeros((4, self._pitch), dtype=torch.int64, device=device)[:, :sequences]
        self.step = DecodeMetadata._make((*scratch, torch.zeros_like(tokens), torch.zeros_like(tokens)))
        self.result = torch.zeros((sequences, 3 + width + depth), dtype=torch.int64, device=device)
        """A row is: rows accepted | non-finite | `tokens` | `drafts`."""
        self.num_accepted = self.result[:, 0]
        self.tokens = self.result[:, 2 : 3 + width]
        """[sequences, width + 1]: the tokens from position `start` on. The first `num_accepted + 1` are final."""
        self.drafts = self.result[:, 3 + width :]

    def load(self, decodes: list[Decode], scratch_slot: int) -> None:
        staged = self._accelerator.pinned_empty(self._inputs.shape, torch.int64)
        inputs = staged.numpy()
        inputs.fill(0)
        fields, tokens, _ = self._split(inputs)
        fields[0] = scratch_slot
        fields[:, : len(decodes)] = np.transpose(
            [(d.slot, d.start if d.tokens else DEVICE_FED, d.query_len, d.query_len - d.drafts) for d in decodes]
        )
        for index, decode in enumerate(decodes):
            if decode.tokens:
                tokens[index, : decode.query_len] = decode.tokens
        self._inputs.copy_(staged, non_blocking=True)
        self.load_masks(decodes, [decode.masks for decode in decodes])

    def load_masks(self, decodes: list[Decode], masks: list[list[bytes | None]]) -> None:
        """Add to the masks that `load` wrote."""
        by_row = {
            row: mask
            for index, (decode, own) in enumerate(zip(decodes, masks, strict=True))
            for row, mask in enumerate(own, index * self.width + decode.query_len - decode.drafts - 1)
            if mask is not None
        }
        if by_row:
            rows = self._accelerator.upload(list(by_row))
            words = np.stack([np.frombuffer(mask, "<i4") for mask in by_row.values()])
            self.masks.index_copy_(0, rows, self._accelerator.upload(words, torch.int32))
            self.masked.index_fill_(0, rows, 1)

    def output(self, decode: Decode, result: list[int], depth: int, logprobs: list[Logprobs]) -> SeqOutput:
        """From one row of a host copy of `result`, and the scores of all the span's rows if they were asked for."""
        num_accepted, non_finite, *rest = result
        if non_finite:
            return SeqOutput(False)
        num_verified = decode.query_len - decode.drafts
        return SeqOutput(
            True,
            rest[num_verified : num_accepted + 1],
            rest[self.width + 1 :][:depth],
            logprobs[num_verified - 1 : num_accepted],
        )

    def _split(self, inputs: "Tensor | np.ndarray") -> tuple:
        pitch, rows = self._pitch, self.sequences * self.width
        tokens, masked = inputs[4 * pitch :].reshape(2, -1)[:, :rows]
        return inputs[: 4 * pitch].reshape(4, pitch)[:, : self.sequences], tokens.reshape(-1, self.width), masked
