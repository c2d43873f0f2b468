"""The CPU devices that conftest.py sets up."""

import jax
import numpy as np


def test_many_collectives_in_flight_dont_deadlock():
    """Without `PJRT_NPROC`, JAX 0.10 on two cores aborts here."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    array = jax.device_put(np.ones((64, 64), "f"), jax.NamedSharding(mesh, jax.P("rows")))
    total = jax.jit(lambda x: x.sum())
    for _ in range(20):
        assert jax.device_get([total(array) for _ in range(100)]) == [array.size] * 100
