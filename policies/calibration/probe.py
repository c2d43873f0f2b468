"""Measures every rung of every matmul in one forward and one backward pass.

The model runs wide. Where the backward pass reaches a matmul, it has the operands and the gradient
of the result. It repeats that matmul on each narrow rung, and the gradient times the change in the
result is what that rung alone would add to each token's loss.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from policies.calibration.ladders import Ladder, exact_product
from policies.calibration.sites import WEIGHTLESS, Place, Site, locator
from policies.compute import grouped, scopes
from policies.compute.serving.rules import Serving
from policies.compute.transform import autocast
from policies.compute.value import Value
from policies.spec import Spec
from policies.tracing import Equation, Function, Jaxpr, calls, interpreter, paths, primitives

# No gradient can leave the bodies of other primitives, such as a `while` or a custom derivative.
_ENTERED = primitives.STATICALLY_RUN | {"cond", "shard_map"}


class Measured(NamedTuple):
    sites: list[Site]
    flops: float  # of all the matmuls of a forward pass, on one batch


def measure(
    ladder: Ladder, loss_fn: Function, model: Any, batches: Iterable[Any], stacks: Collection[str]
) -> Measured:
    """The sites of `loss_fn(model, batch)`. Those in `stacks` are told apart by layer."""
    found: dict[Place, Site] = {}
    place_of = locator(ladder.weights, stacks)
    # float16 would need a loss scale.
    dtype = "float32" if ladder.policy.compute_dtype == "float32" else "bfloat16"
    wide = Spec(compute_dtype=dtype, frozen="bfloat16")
    flops: list[int] = []  # of each batch

    def record(name: str, rungs: Any, own: int, work: int, iteration: Any, figures: Any) -> None:
        place, zeros = place_of(name, int(iteration)), np.zeros(len(rungs))
        site = found.setdefault(place, Site(place, name, rungs, own, 0, zeros, zeros.copy()))
        site.flops += work
        if len(rungs) == len(site.rungs):  # One weight's matmuls may differ in what they can take.
            site.variance[:-1] += np.asarray(figures[0], np.float64)
            site.gradient_error[:-1] += work * np.asarray(figures[1], np.float64)

    def loss(tap: jax.Array, model: Any, batch: Any) -> jax.Array:
        def rules(policy: Spec, jaxpr: Jaxpr, *args: Any, **kwargs: Any) -> Serving:
            jax.debug.callback(functools.partial(flops.append, _all_flops(jaxpr)))
            return _Probe(ladder, tap, record, policy, jaxpr, *args, **kwargs)

        # The loss may write to the model's variables, which must then belong to this trace.
        own = nnx.clone(model, graph=True) if calls.is_object(model) else model
        return autocast(wide, loss_fn, saves=False, make_rules=rules)(own, batch)

    run = compiled(functools.partial(jax.grad(loss), 0.0), model)
    for batch in batches:
        jax.block_until_ready(run(batch))
    jax.effects_barrier()
    for site in found.values():
        site.gradient_error /= site.flops or 1
        site.flops /= len(flops)
        site.variance /= len(flops) ** 2
    # Callbacks come in any order, and the choice must not depend on that.
    ordered = sorted(found.values(), key=lambda site: (site.place.kind, site.place.layer or 0))
    return Measured(ordered, float(np.mean(flops)))


def compiled(fn: Function, model: Any) -> Function:
    """`fn(model, batch)` under `jit`, as a function of the batch. It leaves `model` as it is."""
    call = calls.Call((model,), {})
    run = jax.jit(lambda inputs, batch: fn(*call.rebuild(*inputs)[1], batch))
    return functools.partial(run, call.inputs)


class _Probe(Serving):
    """Makes each matmul's backward pass report its figures.

    The loss is differentiated by `tap`, which every matmul takes and none uses. So the backward
    pass reaches them all, and computes no weight's gradient.
    """

    def __init__(
        self, ladder: Ladder, tap: jax.Array | None, record: Function, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._ladder, self._tap, self._record = ladder, tap, record
        self._iteration: jax.Array | None = None  # of the outermost scan
        self.counts_iterations = True

    def enter(self, eqn: Equation, jaxpr: Jaxpr, iteration: jax.Array | None = None) -> Self:
        inner = super().enter(eqn, jaxpr, iteration)
        if eqn.primitive.name not in _ENTERED:
            inner._tap = None
        if self._iteration is None:
            inner._iteration = iteration
        return inner

    def apply(self, eqn: Equation, values: list[Value]) -> list[Value]:
        results = super().apply(eqn, values)
        is_lookup = eqn.primitive.name == "gather" and values[0].weight is not None
        if self._tap is None or not (is_lookup or eqn.primitive.name in primitives.MATMULS):
            return results
        if is_lookup:  # A table's rows are rounded alike before or after they are looked up.
            values = [results[0].replace(weight=values[0].weight)]
        arrays = [*values[:2], *results]
        if not all(paths.is_float(x) and x.dtype.itemsize > 1 for x in arrays):
            return results
        if any(0 in var.aval.shape for var in eqn.invars):
            return results
        sides = [side for side, value in enumerate(values[:2]) if value.weight is not None]
        name, stack = values[sides[0]].weight if sides else WEIGHTLESS, self.stack_at(eqn)
        assert name is not None
        eqn = grouped.adopted(eqn)
        rungs, own = self._ladder.rungs(name, paths.scope_of(stack), eqn)
        if scopes.has(stack, scopes.FLOAT32) and self._ladder.field == "fp8":
            rungs, own = rungs[-1:], 0
        if len(rungs) == 1 and (is_lookup or not sides):
            return results

        @jax.custom_vjp
        def watched(result: jax.Array, _tap: jax.Array, _saved: Any) -> jax.Array:
            return result

        def backward(saved: Any, gradient: jax.Array) -> Any:
            figures = _figures(self._ladder, rungs[:-1], eqn, saved[0], name, sides, gradient)
            record = functools.partial(self._record, name, rungs, own, _flops(eqn))
            jax.debug.callback(record, saved[1], figures)
            return gradient, None, None

        watched.defvjp(lambda result, _, saved: (result, saved), backward)
        iteration = 0 if self._iteration is None else self._iteration
        saved = jax.lax.stop_gradient(values), iteration
        return [results[0].replace(array=watched(results[0].array, self._tap, saved))]


def _figures(
    ladder: Ladder,
    rungs: tuple[Any, ...],
    eqn: Equation,
    values: list[Value],
    name: str,
    sides: list[int],
    gradient: jax.Array,
) -> tuple[list[jax.Array], list[Any]]:
    """Each rung's variance, and the error of its gradients."""
    operands = [value.astype(jnp.float32) for value in values[:2]]
    groups, gradient = [value.array for value in values[2:]], gradient.astype(jnp.float32)
    changed = ladder.gradients(name, sides)

    def both_passes(product: Callable[..., jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        if not changed:
            return product(eqn, [*operands, *groups]), []
        result, pullback = jax.vjp(lambda *pair: product(eqn, [*pair, *groups]), *operands)
        return result, [grad for side, grad in enumerate(pullback(gradient)) if side in changed]

    exact, exact_grads = both_passes(exact_product)
    variances, errors = [], []
    for rung in rungs:
        result, grads = both_passes(functools.partial(ladder.product, rung, sides=sides))
        by_token = jnp.atleast_1d(gradient * (result - exact)).sum(-1)
        variances.append(jnp.sum(by_token**2))
        errors.append(sum(map(_relative_error, grads, exact_grads)))
    return variances, errors


def _relative_error(found: jax.Array, exact: jax.Array) -> jax.Array:
    return jnp.sum((found - exact) ** 2) / jnp.maximum(jnp.sum(exact**2), jnp.finfo("float32").tiny)


def _flops(eqn: Equation) -> int:
    if eqn.primitive.name not in primitives.MATMULS:
        return 0
    left, right = (var.aval for var in eqn.invars[:2])
    numbers = eqn.params.get("dimension_numbers")
    if eqn.primitive.name == "conv_general_dilated":
        terms = right.size // max(right.shape[numbers.rhs_spec[0]], 1)
    else:
        terms = math.prod(left.shape[axis] for axis in (numbers[0][0] if numbers else [-1]))
    return int(2 * terms * eqn.outvars[0].aval.size)


def _all_flops(jaxpr: Jaxpr) -> int:
    """A `while` counts as one iteration, since its length isn't known."""
    total = 0
    for eqn in jaxpr.eqns:
        runs = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        if eqn.primitive.name == "shard_map":
            runs = math.prod(eqn.params["mesh"].shape[x] for x in eqn.params["newly_manual_axes"])
        total += _flops(eqn) + runs * sum(map(_all_flops, interpreter.bodies(eqn)))
    return total
