"""Memory traffic of `policy.update` around AdamW, compiled for TPUs without a device.

python -m benchmarks.update_traffic [PRESET ...]
"""

import math
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import policies
from policies.gradients import Gradients
from zoo.planning.topology import Topology

TOPOLOGIES = ("v5e:2x2", "v5p:2x2x1")
SHAPES = ((8192, 16384), (8, 2048, 8192))


class Traffic(NamedTuple):
    """Bytes a parameter."""

    moved: float
    floor: float  # each stored byte read and written once, and the gradient read twice
    temporary: float


def measure(
    policy: policies.Policy, topology: str, shapes: tuple = SHAPES, *, clip: bool = True
) -> Traffic:
    chip = Topology.parse(topology).devices()[0]
    place = NamedSharding(Mesh([chip], ("chip",)), PartitionSpec())
    tx = policy.wrap(
        optax.chain(optax.clip_by_global_norm(1) if clip else optax.identity(), optax.adamw(1e-3))
    )
    wide = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    params, state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place),
        jax.eval_shape(lambda w: (policy.cast(w), tx.init(w)), wide),
    )

    def update(grads: list, state: policies.PolicyState, params: list) -> tuple:
        new_params, new_state = policy.update(tx, Gradients(grads), state, params)
        return new_state, new_params

    compiled = jax.jit(update, donate_argnums=(1, 2)).lower(params, state, params).compile()
    count = sum(map(math.prod, shapes))
    held = policies.memory(params, state).bytes_per_parameter
    return Traffic(
        moved=compiled.cost_analysis()["bytes accessed"] / count,
        floor=2 * held,
        temporary=compiled.memory_analysis().peak_memory_in_bytes / count - held,
    )


def main(names: list[str]) -> None:
    print(f"{'preset':20}{'chip':12}{'moved':>8}{'clipped':>9}{'floor':>8}{'temporary':>11}")
    for name in names or policies.names():
        for topology in TOPOLOGIES:
            moved = measure(policies.get(name), topology, clip=False).moved
            clipped, floor, extra = measure(policies.get(name), topology)
            print(
                f"{name:20}{topology:12}{moved:8.2f}{clipped:9.2f}{floor:8.2f}{extra:11.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
