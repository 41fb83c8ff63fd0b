"""Makes the INT4 copy of a rank's output head, which screens the vocabulary and scores DFlash2's drafts."""

import torch

from tandem.checkpoint.quant_format import quantized_format
from tandem.contracts.shard import Range
from tandem.kernels.head import LowBitHead
from tandem.kernels.matrix import Matrix
from tandem.loader.quantize import piece_rows, quantize_rows, zero_matrix


def make_low_bit_head(head: Matrix) -> LowBitHead:
    """Quantise the head a few rows at a time, so that no float32 copy of the whole head is ever held."""
    quant, step = quantized_format("int4", head.outputs, head.inputs), piece_rows(head.inputs)
    pieces = [slice(start, start + step) for start in range(0, head.outputs, step)]
    mean = torch.stack([head.dequantize(torch.float32, rows).sum(0) for rows in pieces]).sum(0) / head.outputs
    matrix = zero_matrix(quant, head.outputs, head.inputs, torch.float32, mean.device)
    errors = mean.new_empty(head.outputs)
    for rows in pieces:
        centred = head.dequantize(torch.float32, rows) - mean
        quantize_rows(centred, quant).copy_into(matrix, rows.start, Range(0, head.inputs))
        errors[rows] = centred.sub_(matrix.dequantize(torch.float32, rows)).square_().mean(1).sqrt_()
    return LowBitHead(matrix, mean, errors)
