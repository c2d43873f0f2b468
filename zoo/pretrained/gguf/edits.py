"""How llama.cpp lays out some tensors, where that differs from `transformers`.

A function here takes a config, and maps a pattern for a name in `transformers` to the tensors
that llama.cpp wants in its place. The first pattern that is found in a name applies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.models import ModelConfig, options

Order = NDArray[np.integer]


class Edit(NamedTuple):
    """How to make one of llama.cpp's tensors. Whole blocks move, so no weight is rounded again.

    Attributes:
      name: its name within a layer, if the name map of `gguf` lacks that.
      outputs: the outputs that it takes, in their order.
      inputs: the new order of the inputs, which move in this many equal runs.
      values: a function of a vector's values, in float32.
    """

    name: str = ""
    outputs: Order | None = None
    inputs: Order | None = None
    values: Callable[[NDArray[Any]], NDArray[Any]] | None = None

    def applied(self, packed: NDArray[Any], output_axis: int) -> NDArray[Any]:
        if self.outputs is not None:
            packed = packed.take(self.outputs, output_axis)
        if self.inputs is not None:
            runs = packed.reshape(*packed.shape[:-1], len(self.inputs), -1)
            packed = runs.take(self.inputs, -2).reshape(packed.shape)
        return self.values(packed) if self.values else packed


Edits = dict[str, list[Edit]]

_PLUS_ONE = [Edit(values=lambda scale: 1 + scale)]


def none(config: ModelConfig) -> Edits:
    return {}


def neox(config: ModelConfig) -> Edits:
    """All queries come first, then all keys, and then all values."""
    return {"query_key_value": [Edit(outputs=_swapped(1, config.heads, 3, config.head_width))]}


def llama(config: ModelConfig) -> Edits:
    """The two features that are rotated together are neighbours, and not half a head apart."""
    half = config.head_width // 2
    return {
        "q_proj": [Edit(outputs=_swapped(config.heads, 2, half, 1))],
        "k_proj": [Edit(outputs=_swapped(config.key_heads, 2, half, 1))],
        "input_linear": _gate_and_up(_halves(config)),
    }


def gemma3(config: ModelConfig) -> Edits:
    return {r"norm\.weight": _PLUS_ONE}


def gemma4(config: ModelConfig) -> Edits:
    return {
        "gate_up_proj": _gate_and_up(_halves(config)),
        r"router\.scale": [Edit("ffn_gate_inp.scale")],
        "per_expert_scale": [Edit("ffn_down_exps.scale")],
    }


def gpt_oss(config: ModelConfig) -> Edits:
    in_turns = np.arange(2 * config.routed_width).reshape(-1, 2).T
    return {
        "gate_up_proj_bias": _gate_and_up(in_turns, "bias"),
        "gate_up_proj": _gate_and_up(in_turns),
        "down_proj_bias": [Edit("ffn_down_exps.bias")],
    }


def qwen3_5(config: ModelConfig) -> Edits:
    """Linear attention's value heads take the key heads in turn, and not one after another."""
    (key_heads, key_width), _, (heads, width) = options.linear_shapes(config)
    by_head, by_feature = (_swapped(1, key_heads, heads // key_heads, n) for n in (1, width))
    before = 2 * key_heads * key_width
    after_keys = np.concatenate([np.arange(before), before + by_feature])
    return {
        "in_proj_qkv|conv1d": [Edit(outputs=after_keys)],
        "in_proj_z": [Edit(outputs=by_feature)],
        "in_proj_[ab]": [Edit(outputs=by_head)],
        "dt_bias": [Edit("ssm_dt.bias", by_head)],
        "A_log": [Edit("ssm_a", by_head, values=lambda log_rate: -np.exp(log_rate))],
        "out_proj": [Edit(inputs=by_head if heads > key_heads else None)],
        r"(?<!linear_attn\.)norm\.weight": _PLUS_ONE,
        "gate_up_proj": _gate_and_up(_halves(config)),
    }


def _swapped(*shape: int) -> Order:
    """The order that reads an axis as four, and swaps the middle two."""
    return np.arange(np.prod(shape)).reshape(shape).swapaxes(1, 2).ravel()


def _halves(config: ModelConfig) -> Order:
    return np.arange(2 * config.routed_width).reshape(2, -1)


def _gate_and_up(outputs: Order, leaf: str = "weight") -> list[Edit]:
    return [Edit(f"ffn_gate_exps.{leaf}", outputs[0]), Edit(f"ffn_up_exps.{leaf}", outputs[1])]
