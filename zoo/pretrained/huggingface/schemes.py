"""The `quantization_config` of a `config.json`: how each module's weight is quantized."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from zoo.errors import UserError
from zoo.models.family import unsupported
from zoo.models.formats import E8M0, FP4, FP8, SCALES, Format

REMEDY = (
    "the model that it was made from, or one in compressed-tensors, fine-grained fp8 or "
    "gpt-oss's MXFP4"
)
_ELEMENTS = {("int", 4): "int4", ("int", 8): "int8", ("float", 4): FP4, ("float", 8): FP8}
_STORAGE = (
    "dense float-quantized int-quantized naive-quantized pack-quantized nvfp4-pack-quantized "
    "mxfp4-pack-quantized mxfp8-quantized mixed-precision"
).split()
_CLASSES = ("Linear", "Embedding")
_REGEX = "re:"


class Scheme(NamedTuple):
    """How a matrix [out, in] is quantized.

    Attributes:
      elements: the codes' dtype.
      block: how many outputs and inputs share a scale; 0 for all.
      scale: the usual dtype of such scales. A file may have another.
    """

    elements: str
    block: tuple[int, int]
    scale: str
    has_global_scale: bool = False
    has_zero_point: bool = False

    @property
    def format(self) -> Format:
        """How we hold it. A code less its zero point needs the next wider integer."""
        elements = self.elements
        if self.has_zero_point:
            elements = "int8" if elements == "int4" else "int16"
        return Format(elements, self.block[1], self.scale, self.has_global_scale)


@dataclasses.dataclass(frozen=True)
class Schemes:
    """A model's schemes, in the terms of compressed-tensors.

    Attributes:
      targets: each scheme with a module's name, its class, or `re:` and a regular expression.
      ignore: the modules that stay wide, named in the same ways.
      has_activations: whether a server also quantizes activations or its cache.
    """

    targets: list[tuple[str, Scheme]]
    ignore: list[str]
    has_activations: bool

    def __post_init__(self) -> None:
        for pattern in (*dict(self.targets), *self.ignore):
            try:
                _matches(pattern, "", "")
            except re.error as error:
                raise ValueError(f"{pattern!r:.80} is no regular expression: {error}") from None

    def stated(self, module: str, kind: str) -> Scheme | None:
        """The scheme of a module of the class `kind`. A name goes before a pattern or a class."""
        if any(_matches(pattern, module, kind) for pattern in self.ignore):
            return None
        ranked = sorted(self.targets, key=lambda x: (x[0] in _CLASSES, x[0].startswith(_REGEX)))
        return next((scheme for name, scheme in ranked if _matches(name, module, kind)), None)

    def candidates(self, module: str, kind: str) -> list[Scheme]:
        """The stated scheme, and then the others.

        A config may name modules as `transformers` renames them, which its files don't.
        """
        schemes = [self.stated(module, kind), *(scheme for _, scheme in self.targets)]
        return list(dict.fromkeys(filter(None, schemes)))


def read(theirs: Mapping[str, Any]) -> Schemes | None:
    """The schemes of a `config.json`, if it has any. Refuses those that we can't decode."""
    levels = (theirs, theirs.get("text_config") or {})
    stated = (each.get(f"{x}_config") for each in levels for x in ("quantization", "compression"))
    if not (settings := next(filter(None, stated), None)):
        return None
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        dtypes = (each.get(key) for each in levels for key in ("dtype", "torch_dtype"))
        return _compressed_tensors(settings, next((x for x in dtypes if x in SCALES), "bfloat16"))
    if method == "fp8":
        return _fine_grained_fp8(settings)
    if method == "mxfp4":
        experts = rf"{_REGEX}.*\.experts\."
        return Schemes([(experts, Scheme(FP4, (1, 32), E8M0))], _not_converted(settings), False)
    raise unsupported("quant_method", method, REMEDY)


def _fine_grained_fp8(settings: Mapping[str, Any]) -> Schemes:
    if settings.get("expert_dtype", "fp8") != "fp8":
        raise unsupported("expert_dtype", settings["expert_dtype"], REMEDY)
    scale = E8M0 if settings.get("scale_fmt") == "ue8m0" else "float32"
    stated = settings.get("weight_block_size", (128, 128))
    blocks = [_block("weight_block_size", stated) if stated else (0, 0)]
    if "weight_block_size" not in settings:  # Older tools state none, and scale by tensor.
        blocks.append((0, 0))
    targets = [("Linear", Scheme(FP8, block, scale)) for block in blocks]
    return Schemes(targets, ["lm_head", *_not_converted(settings)], has_activations=True)


def _not_converted(settings: Mapping[str, Any]) -> list[str]:
    """Each of these is a regular expression for the start of a name, or else a name's end."""
    listed = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or []
    return [rf"{_REGEX}(?:{name})(\.|$)|.*{re.escape(name)}$" for name in listed]


def _compressed_tensors(settings: Mapping[str, Any], dtype: str) -> Schemes:
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unsupported("sparsity_config.format", sparsity, "a model without sparse storage")
    if (settings.get("transform_config") or {}).get("config_groups"):
        raise UserError("a transform_config isn't supported; use a model without rotations")
    groups = list((settings.get("config_groups") or {}).values())
    for level in (settings, *groups):
        if (level.get("format") or "dense") not in _STORAGE:
            raise unsupported("format", level["format"], ", ".join(_STORAGE))
    targets = [
        (target, _scheme(group["weights"], dtype))
        for group in groups
        if group.get("weights")
        for target in group.get("targets") or ["Linear"]
    ]
    activations = [each.get(f"{x}_activations") for each in groups for x in ("input", "output")]
    has_activations = any([*activations, settings.get("kv_cache_scheme")])
    return Schemes(targets, list(settings.get("ignore") or []), has_activations)


def _scheme(weights: Mapping[str, Any], dtype: str) -> Scheme:
    kind, size = (weights.get("type", "int"), weights.get("num_bits", 8)), weights.get("group_size")
    if kind not in _ELEMENTS:
        raise unsupported("(type, num_bits)", kind, "integers or floats of 4 or 8 bits")
    if weights.get("actorder") in (True, "group", "dynamic"):
        instead = "a model without g_idx, such as one with actorder='weight'"
        raise unsupported("actorder", weights["actorder"], instead)
    has_zero_point = not weights.get("symmetric", True)
    if has_zero_point and kind[0] == "float":
        raise unsupported("symmetric", False, "floats without zero points")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = weights.get("strategy") or implied
    if strategy in ("group", "tensor_group"):
        block = _block("group_size", (1, size))
    elif strategy == "block":
        block = _block("block_structure", weights.get("block_structure"))
    elif strategy in ("tensor", "channel"):
        block = (0, 0) if strategy == "tensor" else (1, 0)
    else:
        raise unsupported("strategy", strategy, "tensor, channel, group, tensor_group or block")
    if kind[1] == 4 and block[1] % 2:
        raise unsupported("group_size", block[1], "an even one for 4 bits")
    if has_global_scale := strategy == "tensor_group":
        dtype = FP8
    elif "uint8" in str(weights.get("scale_dtype")):
        dtype = E8M0
    return Scheme(_ELEMENTS[kind], block, dtype, has_global_scale, has_zero_point)


def _block(key: str, sizes: Any) -> tuple[int, int]:
    is_pair = isinstance(sizes, list | tuple) and len(sizes) == 2
    if not (is_pair and all(type(size) is int and size > 0 for size in sizes)):
        raise ValueError(f"{key} makes blocks of {sizes!r:.40}")
    return sizes[0], sizes[1]


def _matches(pattern: str, module: str, kind: str) -> bool:
    # Our names lack the level that a multimodal model puts around its text model.
    pattern, module = (text.replace("language_model.", "") for text in (pattern, module))
    if pattern.startswith(_REGEX):
        return re.match(pattern.removeprefix(_REGEX), module) is not None
    return pattern in (module, kind)
