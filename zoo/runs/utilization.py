"""Model FLOPs utilization (MFU): the share of the devices' peak that the model's matmuls use."""

import math
from collections.abc import Collection

from flax import nnx
from jax.sharding import Mesh

from zoo.models import Model, ModelConfig, options, sharding, weights
from zoo.runtime import chips

_ONCE_A_SEQUENCE = ("pooler/", "classifier/", "next_sentence/")


def active_sizes(model: Model) -> dict[str, int]:
    """How many of each parameter's elements one token meets: all, but for the unchosen experts'."""
    sizes, config = {}, model.config
    for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        size = math.prod(param.shape)
        if "experts" in sharding.axes_of(param):
            size = size // config.experts * config.active_experts
        sizes["/".join(map(str, path))] = size
    return sizes


def active_parameters(model: Model) -> int:
    return sum(active_sizes(model).values())


def flops_per_token(model: ModelConfig, length: int, frozen: Collection[str] = ()) -> int:
    """Forward and backward FLOPs, without recomputation.

    Attention counts as if unmasked, except that a local layer sees only its window. A `frozen`
    matrix gets no gradient, which spares one of its three matmuls. Adapters don't count, and nor
    do the experts that a token isn't sent to.
    """
    per_sequence = (*_ONCE_A_SEQUENCE, "head/") if model.labels else _ONCE_A_SEQUENCE
    sizes = {
        name: size
        for name, size in active_sizes(weights.abstract(model)).items()
        if name.endswith("/kernel") and not name.startswith(per_sequence)
    }
    if model.tied_head and not model.labels:
        sizes["embed/embedding"] = model.vocabulary * model.width
    dense = sum((4 if name in frozen else 6) * size for name, size in sizes.items())
    kinds = zip(model.local_layers, model.linear_layers, strict=True)
    return dense + sum(_mixing_flops(model, length, *kind) for kind in kinds)


def _mixing_flops(model: ModelConfig, length: int, is_local: bool, is_linear: bool) -> int:
    """What one layer's attention costs for a token, beside its projections."""
    if is_linear:
        # It sees no keys. It reads its state twice, and writes to it once.
        (_, key_width), _, values = options.linear_shapes(model)
        return 18 * key_width * math.prod(values)
    if is_local:
        return 12 * model.heads * model.head_width * min(model.window, length)
    return 12 * model.heads * (model.global_head_dim or model.head_width) * length


def peak_tokens_per_second(
    model: ModelConfig,
    length: int,
    mesh: Mesh,
    peak_tflops: float = 0,
    frozen: Collection[str] = (),
) -> float:
    """The speed at an MFU of 1; 0 if the devices' peak is neither given nor known."""
    chip = chips.by_kind(mesh.devices.flat[0].device_kind)
    peak = peak_tflops or (chip.tflops if chip else 0)
    return peak * 1e12 * mesh.size / flops_per_token(model, length, frozen)
