"""The tensors of a GGUF file, from those of `transformers`. Each is planned before any is read."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from zoo.errors import UserError
from zoo.models import ModelConfig
from zoo.pretrained.gguf import architectures, packing, rotary
from zoo.pretrained.gguf.edits import Edit
from zoo.pretrained.huggingface import names
from zoo.pretrained.huggingface.writing import Unread

# llama.cpp needs vectors, biases and convolutions in float32, and its routers are wide by custom.
_IN_FLOAT32 = re.compile(r"\.bias$|ffn_gate_inp|ssm_conv1d|position_embd")
# These are the matrices whose products llama.cpp may multiply by a scale for the whole tensor.
_SCALED = re.compile(r"blk\.\d+\.(?!ffn_gate_inp)")
_EMBEDDING, _HEAD, _ROTARY = "token_embd.weight", "output.weight", "rope_freqs.weight"


class Header(NamedTuple):
    """What a file says of a tensor before its data. `type` is a key of `packing.TYPES`."""

    name: str
    shape: tuple[int, ...]
    type: str

    @property
    def block(self) -> int:
        """How many inputs are stored together."""
        return gguf.GGML_QUANT_SIZES[packing.TYPES[self.type].tensor][0]

    @property
    def size(self) -> int:
        """Its bytes."""
        return math.prod(
            gguf.quant_shape_to_byte_shape(self.shape, packing.TYPES[self.type].tensor)
        )


class Group(NamedTuple):
    """The tensors that one reading gives. Iterating over `data` does that reading."""

    headers: list[Header]
    data: Iterator[NDArray[Any]]


def plan(config: ModelConfig, served: Mapping[str, Unread]) -> list[Group]:
    """All of a file's tensors, unread. Refuses one that the file can't hold."""
    entry = architectures.entry_of(config)
    edits, name_map = entry.edits(config), gguf.get_tensor_name_map(entry.arch, config.layers)

    def edits_of(tensor: names.Tensor) -> list[Edit]:
        """Each edit of a tensor, with its full name."""
        source = tensor.name.replace("*.", "")
        found = next((x for pattern, x in edits.items() if re.search(pattern, source)), [Edit()])
        if found[0].name:
            layer = re.findall(r"\d+", source)[0]
            return [edit._replace(name=f"blk.{layer}.{edit.name}") for edit in found]
        if not (name := name_map.get_name(source, (".weight", ".bias"))):
            raise UserError(f"GGUF has no name for {source} in {config.family}; export a folder")
        if not name.endswith((".weight", ".bias")):
            name += ".weight"
        needs_copy = name == _EMBEDDING and config.tied_head and entry.needs_head
        return [found[0]._replace(name=x) for x in ([name, _HEAD] if needs_copy else [name])]

    groups = [
        _group(config, tensor, [served[name] for name in tensor.pieces], edits_of(tensor))
        for tensor in names.tensors(config)
    ]
    if (divisors := rotary.divisors(config, entry.divides_frequencies)) is not None:
        groups.append(Group([Header(_ROTARY, divisors.shape, "float32")], iter([divisors])))
    return groups


def _group(
    config: ModelConfig, tensor: names.Tensor, pieces: list[Unread], edits: list[Edit]
) -> Group:
    """`pieces` has one tensor, or one for each expert."""
    first, is_stacked = pieces[0], "*" in tensor.name
    # GPT-2 and gpt-oss hold their matrices as [in, out], unless those are rounded.
    is_kernel = tensor.parts[0].name.endswith("/kernel")
    is_flipped = is_kernel and not tensor.transposed and not first.format
    shape = [n for axis, n in enumerate(first.shape) if axis != tensor.unit_axis]
    if is_flipped:
        shape[-2:] = shape[-1], shape[-2]
    if is_stacked:
        shape.insert(0, len(pieces))
    kind = _type_of(tensor.name, first, len(shape) == 1 or bool(_IN_FLOAT32.search(edits[0].name)))
    outputs = -1 if len(shape) == 1 or edits[0].name.endswith(".bias") else -2
    experts = tuple(shape[:-2]) or (1,)

    headers = []
    for edit in edits:
        edited = list(shape)
        if edit.outputs is not None:
            edited[outputs] = len(edit.outputs)
        headers.append(header := Header(edit.name, tuple(edited), kind))
        _check(config, tensor.name, header, edit)
        if kind == "nvfp4":
            headers.append(Header(edit.name.replace(".weight", ".scale"), experts, "float32"))

    def data() -> Iterator[NDArray[Any]]:
        packed, scales = zip(*(_read(kind, piece) for piece in pieces), strict=True)
        whole = np.stack(packed) if is_stacked else packed[0]
        del packed  # A stack is a copy of its pieces.
        if is_flipped:
            whole = whole.swapaxes(-1, -2)
        for edit in edits:
            yield edit.applied(whole.reshape(*shape[:-1], -1), outputs)
            if kind == "nvfp4":
                yield np.broadcast_to(np.ravel(scales), experts)

    return Group(headers, data())


def _read(kind: str, piece: Unread) -> tuple[NDArray[Any], Any]:
    """A tensor in the file's type, and the scale for all of it if it has one."""
    value = piece.read()
    scale = np.asarray(value.scale.scale, np.float32) if kind == "nvfp4" else None
    return packing.TYPES[kind].pack(value), scale


def _type_of(name: str, piece: Unread, is_wide: bool) -> str:
    if not piece.format:
        return "bfloat16" if piece.dtype == "bfloat16" and not is_wide else "float32"
    if piece.format not in packing.TYPES:
        raise UserError(
            f"GGUF can't hold {name} in {piece.format}; "
            f"use {' or '.join(packing.FORMATS)}, or export a folder"
        )
    return piece.format


def _check(config: ModelConfig, source: str, header: Header, edit: Edit) -> None:
    run = header.shape[-1] // (1 if edit.inputs is None else len(edit.inputs))
    if run % header.block:
        what = "inputs" if edit.inputs is None else "inputs for each head"
        raise UserError(
            f"GGUF can't hold {source} in {header.type}, since its {run} {what} are no multiple "
            f"of {header.block}; export it in 16 bits"
        )
    is_scaled = architectures.entry_of(config).scales_products and _SCALED.match(header.name)
    if header.type == "nvfp4" and not is_scaled:
        raise UserError(
            f"llama.cpp would leave out the scale of {config.family}'s {source} in nvfp4; "
            "use q4_0 or q8_0, or export a folder"
        )
