"""Defines the tensors of a decode step, and packs a plan's decodes into those tensors.

Each sequence takes only as many rows as it needs, one sequence after another. The rest of the shape is padding. This
example has three sequences in a shape of 4 sequences and 12 rows:

- A, in slot 5, is host-fed at position 40 with its last token `a` and four drafts that were copied from its context.
- B, in slot 2, is device-fed, with two of the drafter's drafts. Only the device knows its position and its tokens.
- C, in slot 7, runs its prompt's last three tokens from position 100.

                     A           B            C     padding
    inputs.slot      5           2            7     the scratch slot
    inputs.start     40          DEVICE_FED   100   0
    inputs.length    5           3            3     0
    inputs.offset    0           5            8     11
    inputs.num_known 1           1            3     0

    row              0  1  2  3  4  | 5  6  7  | 8  9  10 | 11
    inputs.tokens    a  a1 a2 a3 a4 | .  .  .  | c1 c2 c3 | .
    step.tokens      a  a1 a2 a3 a4 | b  b1 b2 | c1 c2 c3 | .      B's tokens come from its slot state
    sampled          a1 a2 x  .  .  | y  .  .  | .  .  z  | .      a1 and a2 were right; a3 and b1 were not

    output.num_accepted   3                 1            3
    output.tokens         a a1 a2 x . .  |  b y . .   |  c1 c2 c3 z  |  .

So A gains a1, a2 and x, B gains y, and C gains z. In `output.tokens` a sequence has one entry more than it has rows.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tandem.contracts.model_config import ModelConfig
from tandem.contracts.step import Decode, DecodeShape, SeqOutput
from tandem.device.accelerator import Accelerator
from tandem.kernels.metadata import DEVICE_FED, DecodeInput, DecodeMetadata, DecodeOutput, Spans


class _Fields(NamedTuple):
    """The layout of named int64 fields in one buffer, which crosses the bus in a single copy."""

    sizes: dict[str, int]

    @property
    def total(self) -> int:
        return sum(map(_aligned, self.sizes.values()))

    def split(self, buffer: "Tensor | np.ndarray | list[int]") -> dict:
        starts = accumulate(map(_aligned, self.sizes.values()), initial=0)
        return {
            name: buffer[start : start + size] for (name, size), start in zip(self.sizes.items(), starts, strict=False)
        }


def _aligned(size: int) -> int:
    """Round a field up to 16 bytes. Triton would compile a kernel again for a pointer that is not aligned so."""
    return size + size % 2


def row_offsets(decodes: list[Decode]) -> list[int]:
    """Return the index of each decode's first row, followed by the number of all their rows."""
    return list(accumulate((decode.query_len for decode in decodes), initial=0))


class DecodeBatch:
    """The tensors of one decode shape. They never move, so a graph can be replayed over new contents."""

    def __init__(
        self,
        shape: DecodeShape,
        max_depth: int,
        config: ModelConfig,
        hidden_dtype: torch.dtype,
        taps: Tensor,
        accelerator: Accelerator,
    ) -> None:
        """`taps` [taps, at least `shape.rows`, hidden] is memory that all shapes share."""
        self.shape = shape
        self.slots: list[int] = []
        """The slots of the loaded decodes."""
        self.has_masks = False
        """Whether any loaded row has a grammar mask."""
        self._accelerator = accelerator
        device, sequences, rows, hidden = accelerator.device, shape.sequences, shape.rows, config.hidden_size

        def zeros(size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int64, device=device)

        self._input_fields = _Fields(dict.fromkeys(DecodeInput._fields, sequences) | {"tokens": rows, "masked": rows})
        self._input_buffer = zeros(self._input_fields.total)
        fields = self._input_fields.split(self._input_buffer)
        self.masked: Tensor = fields.pop("masked")
        """[rows]: 1 for a row that has a grammar mask in `masks`."""
        self.inputs = DecodeInput(**fields)
        self.masks = torch.zeros((rows, -(-config.vocab_size // 32)), dtype=torch.int32, device=device)
        self.step = DecodeMetadata(
            start=zeros(sequences),
            room=zeros(sequences),
            length=zeros(sequences),
            num_known=zeros(sequences),
            tokens=zeros(rows),
            positions=zeros(rows),
        )

        self.hidden_in = torch.zeros((rows, hidden), dtype=torch.float32, device=device)
        """The residual stream from the previous pipeline stage."""
        self.hidden_out = torch.zeros((rows, hidden), dtype=hidden_dtype, device=device)
        """The final hidden states on the last stage. On earlier stages, the residual stream."""
        self.taps = taps.view(-1)[: len(taps) * rows * hidden].view(len(taps), rows, hidden)

        self._output_fields = _Fields(
            dict.fromkeys(DecodeOutput._fields, sequences)
            | {"tokens": rows + sequences, "drafts": sequences * max_depth}
        )
        self.output_buffer = zeros(self._output_fields.total)
        fields = self._output_fields.split(self.output_buffer)
        self.drafts: Tensor = fields.pop("drafts").view(sequences, max_depth)
        """[sequences, max_depth]: the drafter's drafts for each sequence's next step."""
        self.output = DecodeOutput(**fields)

    def spans(self) -> Spans:
        """Return the step's spans. They are valid once `prepare_decode` has filled `step`."""
        return Spans(
            slot=self.inputs.slot,
            start=self.step.start,
            length=self.step.length,
            offset=self.inputs.offset,
            num_known=self.step.num_known,
            max_query_len=self.shape.max_query_len,
            is_decode=True,
        )

    def load(self, decodes: list[Decode], scratch_slot: int) -> None:
        """Write the decodes into `inputs`. The spans that are left over are empty, and aim at `scratch_slot`."""
        self.slots, self.has_masks = [decode.slot for decode in decodes], False
        staged = self._accelerator.pinned_empty(self._input_buffer.shape, torch.int64)
        on_host = staged.numpy()
        on_host.fill(0)
        fields, count = self._input_fields.split(on_host), len(decodes)
        *offsets, used_rows = row_offsets(decodes)
        fields["slot"][:count] = self.slots
        fields["slot"][count:] = scratch_slot
        fields["start"][:count] = [decode.start if decode.tokens else DEVICE_FED for decode in decodes]
        fields["length"][:count] = [decode.query_len for decode in decodes]
        fields["offset"][:count] = offsets
        fields["offset"][count:] = used_rows
        fields["num_known"][:count] = [decode.num_known for decode in decodes]
        for decode, offset in zip(decodes, offsets, strict=True):
            if decode.tokens:
                fields["tokens"][offset : offset + decode.query_len] = decode.tokens
        self._input_buffer.copy_(staged, non_blocking=True)
        self.load_masks(decodes, [decode.masks for decode in decodes])

    def load_masks(self, decodes: list[Decode], masks: list[list[bytes | None]]) -> None:
        """Add grammar masks to those that `load` wrote. A decode's first mask belongs to its last known row."""
        if not any(masks):
            return
        by_row = {}
        for decode, offset, own_masks in zip(decodes, row_offsets(decodes), masks, strict=False):
            for row, mask in enumerate(own_masks, offset + decode.num_known - 1):
                if mask is not None:
                    by_row[row] = np.frombuffer(mask, "<i4")
        if by_row:
            self.has_masks = True
            rows = self._accelerator.upload(list(by_row))
            self.masks.index_copy_(0, rows, self._accelerator.upload(np.stack(list(by_row.values())), torch.int32))
            self.masked.index_fill_(0, rows, 1)

    def read(self, decodes: list[Decode], output_buffer: list[int], depth: int) -> list[SeqOutput]:
        """Return each decode's new tokens and `depth` drafts, from a host copy of `output_buffer`."""
        fields, max_depth = self._output_fields.split(output_buffer), self.drafts.shape[1]
        outputs = []
        for index, (decode, offset) in enumerate(zip(decodes, row_offsets(decodes), strict=False)):
            if fields["non_finite"][index]:
                outputs.append(SeqOutput(finite=False))
                continue
            first = offset + index
            tokens = fields["tokens"][first + decode.num_known : first + fields["num_accepted"][index] + 1]
            drafts = fields["drafts"][index * max_depth : index * max_depth + depth]
            outputs.append(SeqOutput(finite=True, tokens=tokens, drafts=drafts))
        return outputs
