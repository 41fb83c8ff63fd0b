"""Reads an OpenVINO IR export of a qwen3_5 model as named tensors, without OpenVINO.

Each part is an XML graph whose `Const` layers point into a .bin file. Matrices keep their modules' names. Norms and
`dt_bias` are anonymous, and are known by the operation that they feed. A mixture of experts has one constant for each
projection of all a layer's experts. Its gate and up are named after the operation that split them apart.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from xml.parsers import expat

from tandem.checkpoint.files import StoredTensor, checked_size, cut_off
from tandem.checkpoint.safetensors_index import short_name
from tandem.errors import TandemError

LANGUAGE_MODEL = "openvino_language_model.xml"
PREFIXES = {
    LANGUAGE_MODEL: "",
    "openvino_text_embeddings_model.xml": "embed_tokens.",
    "openvino_mtp_model.xml": "mtp.",
    "openvino_vision_embeddings_model.xml": "visual.patch_embed.",
    "openvino_vision_embeddings_pos_model.xml": "visual.pos_embed.",
    "openvino_vision_embeddings_merger_model.xml": "visual.",
}
"""By file, what its modules' names lack."""

_OPTIONAL = ("mtp.", "visual.")
_TYPES = {"f32": "F32", "f16": "F16", "bf16": "BF16", "u8": "U8", "i8": "I8", "u4": "U4", "i4": "I4"}
_INDEX_TYPES = ("i64", "i32", "boolean")
_LARGEST_OPERAND = 64
"""Anonymous constants of up to this many elements are operands of the graph's arithmetic: epsilons, exponents."""
_COMPANIONS = {"/scale": "_scale", "/zero_point": "_zero_point"}
_BY_OWN_NAME = (
    (r"self\.(.*)_openvino_orig_(weight|bias)", r"\1\2"),
    (r"self\.(.*\.)(weight|bias|down_proj)", r"\1\2"),
    (r"__module\.(.*mlp)/prim::ListUnpack/VariadicSplit\.0", r"\1.experts.gate_proj"),
    (r"__module\.(.*mlp)/prim::ListUnpack/VariadicSplit\.1", r"\1.experts.up_proj"),
    (r"__module\.(.*linear_attn)/aten::_convolution/Reshape", r"\1.conv1d.weight"),
    (r"__module\.(.*linear_attn)/aten::exp/Exp", r"\1.A_log"),
    (r"__module\.proj/aten::_convolution/Reshape", r"proj.bias"),
)
_BY_CONSUMER = (
    (r"__module\.(.*linear_attn)/aten::add/Add_2", r"\1.dt_bias"),
    (r"__module\.([^/]*norm[^/.]*)/aten::(?:mul/Multiply_1|type_as/ConvertLike|layer_norm/Multiply_1)", r"\1.weight"),
    (r"__module\.([^/]*)/aten::layer_norm/Add", r"\1.bias"),
)


@dataclass
class _Layer:
    """One node of an OpenVINO graph."""

    name: str
    type: str
    data: dict[str, str] = field(default_factory=dict)


def has_graphs(folder: Path) -> bool:
    return all((folder / file).exists() for file, prefix in PREFIXES.items() if not prefix.startswith(_OPTIONAL))


def read_openvino(folder: Path, skipped_prefixes: tuple[str, ...], graphs_only: bool) -> dict[str, StoredTensor]:
    """Return an export's tensors by short name, as compressed-tensors would name them.

    Norms hold 1 + w, and `A_log` holds exp(A_log).
    """
    tensors: dict[str, StoredTensor] = {}
    for file, prefix in PREFIXES.items():
        if not prefix.startswith(skipped_prefixes) and (not prefix.startswith(_OPTIONAL) or (folder / file).exists()):
            tensors |= _read_part(folder / file, prefix, graphs_only)
    return tensors


def _read_part(path: Path, prefix: str, graphs_only: bool) -> dict[str, StoredTensor]:
    layers, consumers = _parse_graph(path)
    weights = path.with_suffix(".bin")
    size = None if graphs_only else checked_size(weights)
    tensors: dict[str, StoredTensor] = {}
    for identity, layer in layers.items():
        if layer.type != "Const" or layer.data.get("element_type") in _INDEX_TYPES or "rotary_emb" in layer.name:
            continue
        tensor = _stored(layer, path, weights)
        if size is not None and tensor.offset + tensor.nbytes > size:
            raise cut_off(weights, size, tensor.offset + tensor.nbytes)
        readers = consumers[identity]
        readers = readers + [
            after for reader in readers if layers[reader].type == "Convert" for after in consumers[reader]
        ]
        names = _parameter_names(layer.name, [layers[reader].name for reader in readers])
        if not names and math.prod(tensor.shape) > _LARGEST_OPERAND:
            raise TandemError(
                f"{path}: the constant {layer.name} {list(tensor.shape)} is no known weight of a qwen3_5 model. "
                "Export the model again with `optimum-cli export openvino --weight-format int4` or `int8`, "
                "without --awq and --lora-correction."
            )
        for name in names:
            # Where the head is tied, the language model holds the embedding again, rounded in its own way.
            name = prefix + re.sub(r"^embed_tokens\.", "lm_head.", short_name(name))
            if name in tensors:
                raise TandemError(f"{path}: both {tensors[name].name} and {layer.name} claim to be {name}.")
            tensors[name] = replace(tensor, shape=_plain_shape(name, tensor.shape))
    return tensors


def _parameter_names(own: str, consumers: list[str]) -> set[str]:
    """Several where the exporter has merged constants of equal value."""
    own = own.replace("_compressed", "")  # The exporter adds this to the constants that it has rounded to float16.
    ending = next((ending for ending in _COMPANIONS if own.endswith(ending)), "")
    for pattern, template in _BY_OWN_NAME:
        if match := re.fullmatch(pattern, own.removesuffix(ending)):
            return {match.expand(template) + _COMPANIONS.get(ending, "")}
    matches = ((re.fullmatch(pattern, name), template) for pattern, template in _BY_CONSUMER for name in consumers)
    return {match.expand(template) for match, template in matches if match}


def _plain_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape without the axes that the graph adds for broadcasting."""
    if not shape:
        return shape
    if ".experts." in name:
        return *shape[:2], math.prod(shape[2:])  # [experts, outputs, groups, group size]
    if name.endswith(tuple(_COMPANIONS.values())):
        return shape[0], math.prod(shape[1:])
    if name.endswith("conv1d.weight"):
        return shape[0], 1, math.prod(shape[1:])
    if name.endswith("weight") and len(shape) == 3 and "norm" not in name:
        return shape[0], shape[1] * shape[2]  # [outputs, groups, group size]
    is_vector = re.search(r"(norm[^.]*\.weight|bias|A_log)$", name)
    return (math.prod(shape),) if is_vector else shape


def _stored(layer: _Layer, path: Path, weights: Path) -> StoredTensor:
    element_type = layer.data.get("element_type", "(none)")
    if element_type not in _TYPES:
        raise TandemError(
            f"{path}: the constant {layer.name} has the type {element_type}. Only int4, int8 and 16-bit OpenVINO "
            "exports are supported. Export the model again with `--weight-format int4`."
        )
    try:
        shape = tuple(int(length) for length in layer.data["shape"].split(",") if length.strip())
        tensor = StoredTensor(layer.name, weights, int(layer.data["offset"]), _TYPES[element_type], shape)
        sound = min((tensor.offset, *shape)) >= 0 and tensor.nbytes == int(layer.data["size"])
    except (KeyError, ValueError):
        sound = False
    if not sound:
        raise TandemError(f"{path}: the constant {layer.name} has a damaged shape, offset or size. Download it again.")
    return tensor


def _parse_graph(path: Path) -> tuple[dict[str, _Layer], dict[str, list[str]]]:
    """Return the outermost graph's layers by id, and the ids that each feeds. Loop bodies hold no weights."""
    layers: dict[str, _Layer] = {}
    edges: list[tuple[str, str]] = []
    trail: list[str] = []

    def enter(tag: str, attributes: dict[str, str]) -> None:
        trail.append(tag)
        if len(trail) == 3 and trail[1:] == ["layers", "layer"]:
            if attributes["id"] in layers:
                raise ValueError(f"two layers have the id {attributes['id']}")
            layers[attributes["id"]] = _Layer(attributes["name"], attributes["type"])
        elif len(trail) == 4 and trail[1:] == ["layers", "layer", "data"]:
            next(reversed(layers.values())).data = attributes
        elif len(trail) == 3 and trail[1:] == ["edges", "edge"]:
            edges.append((attributes["from-layer"], attributes["to-layer"]))

    def refuse_doctype(*_: object) -> None:
        raise ValueError("it declares a DOCTYPE")  # Entities could expand without bound.

    checked_size(path)
    parser = expat.ParserCreate()
    parser.StartElementHandler = enter
    parser.EndElementHandler = lambda _: trail.pop()
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        with path.open("rb") as file:
            parser.ParseFile(file)
        consumers = defaultdict(list)
        for source, target in edges:
            if source not in layers or target not in layers:
                raise ValueError(f"an edge joins layers {source} and {target}, and one does not exist")
            consumers[source].append(target)
    except (expat.ExpatError, ValueError, LookupError) as error:
        cause = f"an element lacks the attribute {error}" if isinstance(error, KeyError) else error
        raise TandemError(f"{path} is not a sound OpenVINO graph: {cause}. Download it again.") from error
    return layers, consumers
