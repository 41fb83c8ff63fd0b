"""Recognises how one parameter is stored from the tensors that are present, and checks that they fit together."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tandem.checkpoint.files import FLOAT_TYPES, NIBBLE_TYPES, StoredTensor
from tandem.checkpoint.quant_config import INSTEAD, SUPPORTED, QuantConfig
from tandem.checkpoint.quant_format import BLOCK, DENSE, QuantFormat

Tensors = dict[str, StoredTensor]
ACT_ORDER = f"act-order (desc_act) checkpoints are not supported. Use one quantised without it. {INSTEAD}"


@dataclass(frozen=True)
class StoredWeight:
    """The tensors that store a parameter of N outputs by K inputs in S groups.

    An int32 word packs P values, lowest bits first.

    packing  data       scales                                zeros
    plain    [N, K]     [N, S], [N/128, K/128] or one number  [N, S]
    words    [N, K/P]   [N, S] or one number                  [N/P, S]
    gptq     [K/P, N]   [S, N]                                [S, N/P], less `zero_offset`
    awq      [K, N/8]   [S, N]                                [S, N/8]; a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7

    Without zeros, integers are symmetric about the middle of their range.
    """

    packing: Literal["plain", "words", "gptq", "awq", "gguf"]
    quant: QuantFormat
    data: StoredTensor
    scales: StoredTensor | None = None
    zeros: StoredTensor | None = None
    zero_offset: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class GgufWeight(StoredWeight):
    """A parameter in a GGUF file. `data` has a row of floats, or of quantised blocks, for each output."""

    type: str
    """The name of its ggml type, such as `Q4_K`."""
    row_order: np.ndarray | None = None
    """For each row of the parameter, its row in the file. None if the order is the same."""
    column_order: np.ndarray | None = None
    more_columns: StoredTensor | None = None
    """A second tensor, whose columns follow those of `data`."""
    negated: bool = False


def take_weight(tensors: Tensors, name: str, shape: tuple[int, ...], quant_config: QuantConfig) -> StoredWeight | None:
    """Removes from `tensors` those that make up the parameter `name`. None if it is not there."""
    module = name.removesuffix(".weight")
    if len(shape) == 2 and f"{module}.qweight" in tensors:
        take = _take_awq if quant_config.method == "awq" else _take_gptq
        return take(tensors, module, shape[0], shape[1], quant_config)
    if len(shape) == 2 and f"{module}.weight_packed" in tensors:
        return _take_words(tensors, module, shape[0], shape[1], quant_config)
    if name not in tensors:
        return None
    data = tensors.pop(name)
    _expect(data, (*FLOAT_TYPES, "F8_E4M3", "I8", "U8", *NIBBLE_TYPES), shape)
    if data.dtype in FLOAT_TYPES:
        return StoredWeight("plain", DENSE, data)
    outputs, inputs = shape[0], math.prod(shape[1:])
    scale_name = f"{module}.weight_scale_inv"
    scales = _companion(tensors, scale_name if scale_name in tensors else f"{module}.weight_scale", data)
    if data.dtype == "F8_E4M3":
        return StoredWeight("plain", _fp8_format(scales, outputs, inputs), data, scales)
    group = _row_group(scales, outputs, inputs, quant_config)
    zeros = _zeros(tensors, module, data, quant_config)
    if zeros:
        _expect(zeros, (data.dtype,), scales.shape)
    _check_order(tensors.pop(f"{module}.weight_g_idx", None), data, inputs, group, quant_config)
    if data.dtype in NIBBLE_TYPES and inputs % 2:
        raise data.error(f"has 4-bit values in rows of odd length ({inputs}), which is not supported.")
    quant = _integer_format(8 if data.dtype in NIBBLE_TYPES else 4, group, scales)
    return StoredWeight("plain", quant, data, scales, zeros)


def _take_awq(tensors: Tensors, module: str, outputs: int, inputs: int, quant_config: QuantConfig) -> StoredWeight:
    data = tensors.pop(f"{module}.qweight")
    _expect(data, ("I32",), (inputs, -(-outputs // 8)))
    if inputs % 2:
        raise data.error(f"has 4-bit values for an odd number of inputs ({inputs}), which is not supported.")
    scales, zeros, group = _take_column_groups(tensors, module, data, outputs, inputs, 8, quant_config)
    return StoredWeight("awq", _integer_format(8, group, scales), data, scales, zeros)


def _take_gptq(tensors: Tensors, module: str, outputs: int, inputs: int, quant_config: QuantConfig) -> StoredWeight:
    data = tensors.pop(f"{module}.qweight")
    if quant_config.method != "gptq":
        raise data.error(f"is packed, but config.json has no GPTQ, AWQ or AutoRound quantization_config. {SUPPORTED}")
    per_word = 4 if data.shape == (-(-inputs // 4), outputs) else 8
    _expect(data, ("I32",), (-(-inputs // per_word), outputs))
    scales, zeros, group = _take_column_groups(tensors, module, data, outputs, inputs, per_word, quant_config)
    return StoredWeight("gptq", _integer_format(per_word, group, scales), data, scales, zeros, quant_config.zero_offset)


def _take_column_groups(
    tensors: Tensors,
    module: str,
    data: StoredTensor,
    outputs: int,
    inputs: int,
    per_word: int,
    quant_config: QuantConfig,
) -> tuple[StoredTensor, StoredTensor, int]:
    """Return the scales, zeros and group size of a GPTQ or AWQ matrix."""
    scales, zeros = (_companion(tensors, f"{module}.{name}", data) for name in ("scales", "qzeros"))
    group = _group(scales, scales.shape[0] if scales.shape else 0, inputs, quant_config)
    _expect(scales, FLOAT_TYPES, (-(-inputs // group), outputs))
    _expect(zeros, ("I32",), (scales.shape[0], -(-outputs // per_word)))
    _check_order(tensors.pop(f"{module}.g_idx", None), data, inputs, group, quant_config)
    return scales, zeros, group


def _take_words(tensors: Tensors, module: str, outputs: int, inputs: int, quant_config: QuantConfig) -> StoredWeight:
    data = tensors.pop(f"{module}.weight_packed")
    per_word = 4 if data.shape == (outputs, -(-inputs // 4)) else 8
    _expect(data, ("I32",), (outputs, -(-inputs // per_word)))
    if declared := tensors.pop(f"{module}.weight_shape", None):
        _expect(declared, ("I32", "I64"), (2,))
        if (found := _integers(declared).tolist()) != [outputs, inputs]:
            raise declared.error(f"says {found}, but config.json implies {[outputs, inputs]}.")
    scales = _companion(tensors, f"{module}.weight_scale", data)
    group = _row_group(scales, outputs, inputs, quant_config)
    zeros = _zeros(tensors, module, data, quant_config)
    if zeros:
        _expect(zeros, ("I32",), (-(-outputs // per_word), -(-inputs // group)))
    _check_order(tensors.pop(f"{module}.weight_g_idx", None), data, inputs, group, quant_config)
    return StoredWeight("words", _integer_format(per_word, group, scales), data, scales, zeros)


def _expect(tensor: StoredTensor, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> None:
    if tensor.dtype not in dtypes:
        raise tensor.error(f"has the type {tensor.dtype}; expected {' or '.join(dtypes)}. {SUPPORTED}")
    if tensor.shape != shape:
        raise tensor.error(
            f"has the shape {list(tensor.shape)}, but config.json implies {list(shape)}. "
            "The config and the weights must come from the same checkpoint."
        )


def _companion(tensors: Tensors, name: str, data: StoredTensor) -> StoredTensor:
    if name not in tensors:
        raise data.error(
            f"is quantised, but its `{name.rpartition('.')[2]}` is missing. Download the checkpoint again."
        )
    return tensors.pop(name)


def _zeros(tensors: Tensors, module: str, data: StoredTensor, quant_config: QuantConfig) -> StoredTensor | None:
    name = f"{module}.weight_zero_point"
    expected = data.dtype in ("U8", "U4") or not quant_config.symmetric
    return _companion(tensors, name, data) if name in tensors or expected else None


def _fp8_format(scales: StoredTensor, outputs: int, inputs: int) -> QuantFormat:
    blocks = (-(-outputs // BLOCK), -(-inputs // BLOCK))
    by_row = scales.shape in ((), (1,), (1, 1), (outputs,), (outputs, 1)) and scales.shape != blocks
    _expect(scales, FLOAT_TYPES, scales.shape if by_row else blocks)
    return QuantFormat("fp8_row", inputs) if by_row else QuantFormat("fp8_block", BLOCK)


def _integer_format(per_word: int, group: int, scales: StoredTensor) -> QuantFormat:
    if per_word == 4:
        return QuantFormat("int8", group)
    return QuantFormat("int4", group, "bfloat16" if scales.dtype == "BF16" else "float16")


def _row_group(scales: StoredTensor, outputs: int, inputs: int, quant_config: QuantConfig) -> int:
    if scales.shape in ((), (1,), (1, 1), (outputs,)):
        _expect(scales, FLOAT_TYPES, scales.shape)
        return inputs
    group = _group(scales, scales.shape[-1], inputs, quant_config)
    _expect(scales, FLOAT_TYPES, (outputs, -(-inputs // group)))
    return group


def _group(scales: StoredTensor, count: int, inputs: int, quant_config: QuantConfig) -> int:
    """Return the group size, from how many groups a row has."""
    if quant_config.group and -(-inputs // quant_config.group) == count:
        return min(quant_config.group, inputs)
    if count == 0 or inputs % count:
        raise scales.error(f"has the shape {list(scales.shape)}, which does not divide {inputs} inputs into groups.")
    return inputs // count


def _check_order(
    order: StoredTensor | None, data: StoredTensor, inputs: int, group: int, quant_config: QuantConfig
) -> None:
    if order is None:
        if quant_config.act_order and group < inputs:
            raise data.error(f"has no g_idx, though config.json says that its inputs are reordered: {ACT_ORDER}")
        return
    _expect(order, ("I32", "I64"), (inputs,))
    if not np.array_equal(_integers(order), np.arange(inputs) // group):
        raise order.error(f"reorders the inputs: {ACT_ORDER}")


def _integers(tensor: StoredTensor) -> np.ndarray:
    return np.frombuffer(tensor.read_bytes(), "<i4" if tensor.dtype == "I32" else "<i8")
