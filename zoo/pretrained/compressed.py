"""Served weights as compressed-tensors, which vLLM and `transformers` load.

What follows was read in vLLM 0.36, which hasn't been run on these files, and is tested in
`transformers` 5.27:

- Both leave a module wide if no target names it. Targets are names, and not the class `Linear`,
  since the two differ in which modules are of that class.
- vLLM joins the matrices of `serving.fused`, and all of a layer's experts. Each such set needs one
  scheme, and one NVFP4 scale for the tensor, which a file holds as a divisor.
- Quantized experts are three tensors each, as `experts.0.gate_proj`. vLLM reads those for any
  family but gpt-oss, and `transformers` only for those that were published in that form.
- `transformers` takes one scheme for the experts of all layers, and drops their NVFP4 divisor.
  That can't be folded into the blocks' scales, since most would then be subnormal in e4m3.
- vLLM has no kernel for fp8 experts with wide inputs, so their group states dynamic fp8 inputs.
- Only vLLM can quantize GPT-2's layers. It transposes each tensor whose name ends in `.weight`, so
  fp8's codes are `[in, out]` there, and all others `[out, in]`.
"""

import collections
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from policies.extend import serving
from zoo.errors import UserError
from zoo.models.family import Names, stored
from zoo.pretrained.huggingface import configs, names, writing
from zoo.pretrained.huggingface.writing import Unread
from zoo.pretrained.served import Rounding, Served

# Each format's name for its storage, and its weights' settings.
_SCHEMES: dict[str, tuple[str, dict[str, Any]]] = {
    "int4": ("pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group"}),
    "nvfp4": ("nvfp4-pack-quantized", {"num_bits": 4, "type": "float", "strategy": "tensor_group"}),
    "fp8": ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
}
FORMATS = tuple(_SCHEMES)
_FP8_INPUTS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
# Neither runtime can quantize these. They aren't dense layers there, or are built without a scheme.
_WIDE = re.compile(r"/router/|/shared_gate/|/embedding$")
_GATES = "/gates/"  # vLLM joins the two gates of a linear attention.


class _Scheme(NamedTuple):
    format: str
    group_size: int | None
    is_for_experts: bool


class Layout:
    """How a rounded model lies in a folder. It refuses one that neither runtime could load.

    Attributes:
      notes: what the user must know about the runtimes.
    """

    def __init__(self, rounding: Rounding) -> None:
        self._rounding, self._kind = rounding, configs.architecture_of(rounding.config)
        self._form = self._chosen_form()
        self._tensors = writing.exported(rounding.config, self._form)
        self._schemes = {t.name: scheme for t in self._tensors if (scheme := self._scheme_of(t))}
        self._share_group_sizes()
        not_vllm = next(self._against_vllm(), "")
        not_transformers = next(self._against_transformers(), "")
        if not_vllm and not_transformers:
            raise UserError(
                f"nothing could load this export: {not_vllm}, and {not_transformers}; give those "
                "weights one format"
            )
        self._refusal = not_transformers and f"{configs.ONLY_VLLM}, since {not_transformers}"
        self.notes = [f"Load it with transformers, since {not_vllm}"] if not_vllm else []
        if self._refusal:
            self.notes.append(self._refusal)
        if any(x.is_for_experts and x.format == "fp8" for x in self._schemes.values()):
            self.notes.append("vLLM rounds the inputs of fp8 experts too, which wasn't measured")

    def tensors(self, served: Served) -> dict[str, Unread]:
        """What the safetensors hold, by name."""
        given, pieces = served.tensors(self._form), writing.Pieces()
        planned: dict[str, Unread] = {}
        for tensor in self._tensors:
            for name in tensor.pieces:
                if scheme := self._schemes.get(tensor.name):
                    planned |= _packed(name, given[name], scheme, tensor.transposed, pieces)
                else:
                    planned[name] = given[name]
        return planned

    def _chosen_form(self) -> Names | None:
        """The form with a tensor for each expert, if any is rounded."""
        if not (experts := [name for name in self._rounding.formats if "/experts/" in name]):
            return None
        for form in self._kind.forms:
            if any("*" in stored(theirs).name for theirs in form.values()):
                return form
        raise UserError(
            f"neither vLLM nor transformers loads {experts[0]} of {self._kind.model_type} from "
            "compressed-tensors; use q4_0 in a GGUF file, or give the experts an override with "
            "serving=None"
        )

    def _scheme_of(self, tensor: names.Tensor) -> _Scheme | None:
        if not (format := self._rounding.format_of(tensor)):
            return None
        part = tensor.parts[0]
        if _WIDE.search(part.name):
            raise UserError(
                f"compressed-tensors can't hold {part.name} in {format} for a runtime to load; "
                "leave it wide, or export a GGUF file"
            )
        blocks = serving.FORMATS[format]
        size = blocks.block_for(part.shape[-2], part.name) if blocks.blocks else None
        return _Scheme(format, size, "*" in tensor.name)

    def _joined_by_vllm(self) -> list[list[names.Tensor]]:
        """The sets of tensors that vLLM holds as one."""
        matrices = [t for t in self._tensors if t.parts[0].name.endswith("/kernel")]
        groups = serving.fused({tensor.parts[0].name for tensor in matrices})
        first = {name: min(group) for group in groups for name in group}
        found = collections.defaultdict(list)
        for tensor in matrices:
            part = tensor.parts[0]
            is_whole_module = "*" in tensor.name or _GATES in part.name
            key = part.name.rsplit("/", 2)[0] if is_whole_module else first[part.name]
            found[key, part.slot].append(tensor)
        return list(found.values())

    def _share_group_sizes(self) -> None:
        """Gives all experts of a format their smallest group size. Repeating a scale is exact."""
        experts = {n: x for n, x in self._schemes.items() if x.is_for_experts and x.group_size}
        for name, scheme in experts.items():
            sizes = (x.group_size or 0 for x in experts.values() if x.format == scheme.format)
            self._schemes[name] = scheme._replace(group_size=min(sizes))

    def _against_vllm(self) -> Iterator[str]:
        for first, *others in self._joined_by_vllm():
            for other in others:
                if self._schemes.get(first.name) != self._schemes.get(other.name):
                    yield f"vLLM needs one format for {_shown(first)} and {_shown(other)}"

    def _against_transformers(self) -> Iterator[str]:
        kind = self._kind
        if any(t.name in self._schemes and not t.transposed for t in self._tensors):
            yield f"transformers can't load the quantized `Conv1D` layers of `{kind.model_type}`"
        if not any(scheme.is_for_experts for scheme in self._schemes.values()):
            return
        schemes = {self._schemes.get(t.name) for t in self._tensors if "*" in t.name}
        if not kind.merges_experts:
            yield f"transformers can't load the quantized experts of `{kind.model_type}`"
        elif len(schemes) > 1:
            yield "transformers needs one format for the experts of all layers"
        elif any(scheme and scheme.format == "nvfp4" for scheme in schemes):
            yield "transformers leaves out the scale for the tensor as it loads nvfp4 experts"

    def settings(self) -> dict[str, Any]:
        """The keys for `config.json`."""
        found: dict[str, Any] = {"quantization_config": self._quantization_config()}
        if self._refusal:
            # `transformers` would load wrong weights and go on. It takes this key for a file's
            # name, and raises an error that quotes it. vLLM doesn't read the key.
            found["transformers_weights"] = self._refusal
        return found

    def _quantization_config(self) -> dict[str, Any]:
        targets: dict[_Scheme | None, list[str]] = collections.defaultdict(list)
        for tensor in self._tensors:
            if tensor.parts[0].name.endswith("/kernel") and tensor.name.endswith(".weight"):
                targets[self._schemes.get(tensor.name)] += self._targets(tensor.name)
        tied = [name for name in names.aliases(self._rounding.config) if name.endswith(".weight")]
        ignore = targets.pop(None, []) + [each for name in tied for each in self._targets(name)]
        groups = [_group(scheme, its) for scheme, its in targets.items() if scheme]
        storage = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": storage.pop() if len(storage) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": ignore,
        }

    def _targets(self, tensor: str) -> list[str]:
        """A tensor's module, under each name that a runtime may give it."""
        module = tensor.removesuffix(".weight")
        if "*" in module:
            return ["re:" + re.escape(module).replace(r"\*", r"\d+") + "$"]
        return [module, *(other for other, usual in self._kind.aliases.items() if usual == module)]


def _shown(tensor: names.Tensor) -> str:
    return f"`{tensor.name.removesuffix('.weight')}`"


def _group(scheme: _Scheme, targets: list[str]) -> dict[str, Any]:
    storage, settings = _SCHEMES[scheme.format]
    has_inputs = scheme.is_for_experts and scheme.format == "fp8"
    return {
        "format": storage,
        "weights": {**settings, "group_size": scheme.group_size, "symmetric": True},
        "input_activations": {**_FP8_INPUTS, "symmetric": True} if has_inputs else None,
        "targets": targets,
    }


def _packed(
    name: str, tensor: Unread, scheme: _Scheme, is_transposed: bool, pieces: writing.Pieces
) -> dict[str, Unread]:
    """The tensors that hold the rounded matrix `name`. Reading the first computes them all."""
    outputs, inputs = tensor.shape
    blocks = inputs // (scheme.group_size or inputs)
    held: dict[str, tuple[tuple[int, ...], str]] = {
        "_scale": ((outputs, blocks), serving.FORMATS[scheme.format].scales)
    }
    if scheme.format == "int4":
        held |= {"_packed": ((outputs, inputs // 8), "int32"), "_shape": ((2,), "int64")}
    elif scheme.format == "nvfp4":
        held |= {"_packed": ((outputs, inputs // 2), "uint8"), "_global_scale": ((1,), "float32")}
    else:
        held[""] = (tensor.shape if is_transposed else (inputs, outputs), "float8_e4m3fn")

    def arrays() -> dict[str, Any]:
        matrix = tensor.read()
        if scheme.format == "int4":
            found = {
                "_packed": _nibbles(matrix.data.astype(np.int8) + 8).view("<i4"),
                "_scale": matrix.scale.repeat(blocks // matrix.scale.shape[-1], -1),
                "_shape": np.array(tensor.shape),
            }
        elif scheme.format == "nvfp4":
            found = {
                "_packed": _nibbles(matrix.data),
                "_scale": matrix.scale.data,
                # It is a power of two, or the reciprocal of a published divisor.
                "_global_scale": 1 / matrix.scale.scale.reshape(1),
            }
        else:
            found = {"": matrix.data if is_transposed else matrix.data.T, "_scale": matrix.scale}
        return {name + suffix: array for suffix, array in found.items()}

    return {
        name + suffix: Unread(*like, functools.partial(pieces.take, name + suffix, arrays))
        for suffix, like in held.items()
    }


def _nibbles(codes: np.ndarray) -> np.ndarray:
    """Two neighbouring codes in each byte, with the first in its low bits."""
    codes = np.ascontiguousarray(codes).view(np.uint8)
    return codes[..., ::2] & 15 | codes[..., 1::2] << 4
