"""The jaxpr interpreter that all of the library's transforms share.

`evaluate` runs a jaxpr on values of any pytree type. It rebuilds control flow around them, and
hands every other equation to a set of `Rules`.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Generic, Self, TypeAlias, TypeVar

import jax
from jax import lax
from jax.extend import core, source_info_util
from jax.sharding import NamedSharding

from policies.tracing import primitives

V = TypeVar("V")
Jaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr  # Both have `invars`, `eqns` and `outvars`.
Aval: TypeAlias = jax.core.ShapedArray
Equation: TypeAlias = Any  # a JaxprEqn; its own annotations hide that its variables have shapes


class Rules(Generic[V]):
    """How `evaluate` treats values of type `V`. The defaults run arrays as they were traced."""

    name_stack = ""  # the scopes of the equations around the current jaxpr
    counts_iterations = False  # whether `enter` needs a scan's iteration number

    def lift(self, array: Any) -> V:
        """A constant as a value."""
        return array

    def handler(self, eqn: Equation) -> Callable[..., list[V]]:
        """The function of `(rules, eqn, values)` that runs `eqn`."""
        return CONTROL_FLOW.get(eqn.primitive.name, type(self).apply)

    def apply(self, eqn: Equation, values: list[V]) -> list[V]:
        """Runs an equation that isn't control flow."""
        if eqn.primitive.name in primitives.CUSTOM_DERIVATIVES:
            return call(self, eqn, values)
        return bind(eqn, values)

    def enter(self, eqn: Equation, jaxpr: Jaxpr, iteration: jax.Array | None = None) -> Self:
        """The rules for `jaxpr`, a body of `eqn`; in a scan, for one iteration of it."""
        inner = copy.copy(self)
        inner.name_stack = self.stack_at(eqn)
        return inner

    def run(self, jaxpr: Jaxpr, values: Sequence[V]) -> list[V]:
        """Runs the body that these rules have just entered."""
        return evaluate(self, jaxpr, values)

    def stack_at(self, eqn: Equation) -> str:
        return f"{self.name_stack}/{eqn.source_info.name_stack}"

    def materialize(self, value: V) -> V:
        """`value` as it is kept in memory, on entering or leaving a loop or a checkpoint."""
        return value

    def loop_invariant(self, value: V) -> V:
        """`value` as all iterations of a loop read it."""
        return value

    def carry(self, value: V, aval: Aval, like: V | None) -> V:
        """`value` as a loop's carry. After the first iteration, it must have the form of `like`."""
        return value

    def unify(self, value: V, aval: Aval) -> V:
        """`value` in a form that depends on `aval` alone, so that branches agree."""
        return value

    def unstack(self, value: V) -> V:
        """`value` with a leading axis on every leaf, for a scan to slice."""
        return value

    def stacked(self, value: V) -> V:
        """A scan's stacked output as one value again: the inverse of `unstack`."""
        return value

    def into_shards(self, value: V) -> V:
        """`value` for entering or leaving `shard_map`: its arrays, then scalars that all share."""
        return value

    def predicate(self, value: V) -> jax.Array:
        """The array in an integer or boolean value."""
        return jax.tree.leaves(value)[0]

    def constrain(self, value: V, sharding: NamedSharding) -> V:
        return jax.tree.map(
            lambda leaf: lax.with_sharding_constraint(leaf, sharding) if leaf.ndim else leaf, value
        )


def evaluate(rules: Rules[V], jaxpr: Jaxpr, values: Sequence[V]) -> list[V]:
    """Runs a jaxpr, open or closed, under `rules`."""
    consts = map(rules.lift, getattr(jaxpr, "consts", ()))
    env: dict[Any, V] = dict(zip(jaxpr.constvars, consts, strict=True))
    env.update(zip(jaxpr.invars, values, strict=True))

    def read(atom: Any) -> V:
        return rules.lift(atom.val) if isinstance(atom, core.Literal) else env[atom]

    for eqn in jaxpr.eqns:
        run = rules.handler(eqn)
        name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        traceback = eqn.source_info.traceback
        with source_info_util.user_context(traceback, name_stack=name_stack), eqn.ctx.manager:
            results = run(rules, eqn, [read(atom) for atom in eqn.invars])
        env.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def bind(eqn: Equation, arrays: Sequence[Any], **changes: object) -> list[Any]:
    """Runs an equation's primitive on `arrays`, with some parameters changed."""
    primitive = eqn.primitive
    result = primitive.bind(*arrays, **primitive.get_bind_params({**eqn.params, **changes}))
    return list(result) if primitive.multiple_results else [result]


def opened(jaxpr: Jaxpr) -> Any:
    """The plain jaxpr inside a `ClosedJaxpr`, or `jaxpr` itself."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def body_of(eqn: Equation) -> Any:
    """The one jaxpr of a call, a scan or a checkpoint."""
    return eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"]


def bodies(eqn: Equation) -> Iterator[Any]:
    """The jaxprs among an equation's parameters, without their constants."""
    for param in eqn.params.values():
        items = param if isinstance(param, tuple | list) else [param]
        yield from (item for item in map(opened, items) if hasattr(item, "eqns"))


def inside(eqn: Equation, names: Collection[str]) -> Iterator[Equation]:
    """The equations of these primitives in an equation's bodies, at any depth."""
    for inner in (inner for body in bodies(eqn) for inner in body.eqns):
        if inner.primitive.name in names:
            yield inner
        yield from inside(inner, names)


def matmuls_inside(eqn: Equation) -> Iterator[Equation]:
    return inside(eqn, primitives.MATMULS)


def user_line(eqn: Equation) -> str:
    """The file, line and function of the user's code that made `eqn`."""
    return source_info_util.summarize(eqn.source_info)


def call(rules: Rules[V], eqn: Equation, values: list[V]) -> list[V]:
    """Inlines a call's body, keeping its input and output shardings as constraints."""

    def constrained(items: list[V], key: str) -> list[V]:
        shardings = eqn.params.get(key, [None] * len(items))
        return [
            rules.constrain(item, sharding) if isinstance(sharding, NamedSharding) else item
            for item, sharding in zip(items, shardings, strict=True)
        ]

    results = _run(rules, eqn, body_of(eqn), constrained(values, "in_shardings"))
    return constrained(results, "out_shardings")


def _run(rules: Rules[V], eqn: Equation, jaxpr: Jaxpr, values: Sequence[V]) -> list[V]:
    return rules.enter(eqn, jaxpr).run(jaxpr, values)


def _carried(
    rules: Rules[V], values: Sequence[V], variables: Sequence[Any], like: Sequence[V] | None = None
) -> list[V]:
    return [
        rules.carry(value, variables[i].aval, None if like is None else like[i])
        for i, value in enumerate(values)
    ]


def scan_inputs(eqn: Equation) -> tuple[int, int]:
    """Where a scan's carry starts among its inputs, and where the stacked ones do."""
    body = body_of(eqn)

    # JAX versions describe the split differently, but the shapes always show it.
    def count_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim != b.aval.ndim for a, b in zip(outer, inner, strict=True))

    first_x = len(eqn.invars) - count_stacked(eqn.invars, body.invars)
    return first_x - len(eqn.outvars) + count_stacked(eqn.outvars, body.outvars), first_x


def _scan(rules: Rules[V], eqn: Equation, values: list[V]) -> list[V]:
    body, (first_carry, first_x) = body_of(eqn), scan_inputs(eqn)
    carries = first_x - first_carry
    consts = [rules.loop_invariant(value) for value in values[:first_carry]]

    def step(carry: list[V], sliced: Any) -> tuple[list[V], list[V]]:
        iteration, xs = sliced
        results = rules.enter(eqn, body, iteration).run(body, [*consts, *carry, *xs])
        ys = [rules.materialize(y) for y in results[carries:]]
        return _carried(rules, results[:carries], eqn.outvars, carry), ys

    iterations = lax.iota("int32", eqn.params["length"]) if rules.counts_iterations else None
    carry, ys = lax.scan(
        step,
        _carried(rules, values[first_carry:first_x], eqn.outvars),
        (iterations, [rules.unstack(rules.materialize(x)) for x in values[first_x:]]),
        **{key: eqn.params[key] for key in ("length", "reverse", "unroll")},
    )
    return [*carry, *map(rules.stacked, ys)]


def _while(rules: Rules[V], eqn: Equation, values: list[V]) -> list[V]:
    first_body = eqn.params["cond_nconsts"]
    first_carry = first_body + eqn.params["body_nconsts"]

    def keep_going(carry: list[V]) -> jax.Array:
        inputs = [*values[:first_body], *carry]
        return rules.predicate(_run(rules, eqn, eqn.params["cond_jaxpr"], inputs)[0])

    def step(carry: list[V]) -> list[V]:
        inputs = [*values[first_body:first_carry], *carry]
        results = _run(rules, eqn, eqn.params["body_jaxpr"], inputs)
        return _carried(rules, results, eqn.outvars, carry)

    def batched_step(carry: list[V]) -> list[V]:
        # Under vmap each row has its own condition, and a finished row keeps its values.
        going = keep_going(carry)
        select = jax.make_jaxpr(_select_rows)(going, *[[v.aval for v in eqn.outvars]] * 2)
        results = _run(rules, eqn, select, [rules.lift(going), *step(carry), *carry])
        return _carried(rules, results, eqn.outvars, carry)

    initial = _carried(rules, values[first_carry:], eqn.outvars)
    if eqn.params["cond_jaxpr"].outvars[0].aval.ndim:
        return lax.while_loop(lambda carry: keep_going(carry).any(), batched_step, initial)
    return lax.while_loop(keep_going, step, initial)


def _select_rows(going: jax.Array, new: list[jax.Array], old: list[jax.Array]) -> list[jax.Array]:
    return [
        lax.select(lax.broadcast_in_dim(going, a.shape, range(going.ndim)), a, b)
        for a, b in zip(new, old, strict=True)
    ]


def _cond(rules: Rules[V], eqn: Equation, values: list[V]) -> list[V]:
    def branch(jaxpr: Jaxpr) -> Callable[..., list[V]]:
        def run(*operands: V) -> list[V]:
            results = _run(rules, eqn, jaxpr, operands)
            return [rules.unify(r, v.aval) for r, v in zip(results, eqn.outvars, strict=True)]

        return run

    branches = [branch(jaxpr) for jaxpr in eqn.params["branches"]]
    if platforms := eqn.params.get("branches_platforms"):
        pairs = zip(platforms, branches, strict=True)
        cases = {name: run for names, run in pairs for name in names or ["default"]}
        return lax.platform_dependent(*values[1:], **cases)
    return lax.switch(rules.predicate(values[0]), branches, *values[1:])


def _checkpoint(rules: Rules[V], eqn: Equation, values: list[V]) -> list[V]:
    def body(*operands: V) -> list[V]:
        return [rules.materialize(result) for result in _run(rules, eqn, body_of(eqn), operands)]

    values = [rules.materialize(value) for value in values]
    prevent_cse = eqn.params["prevent_cse"]
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    if eqn.params["differentiated"]:
        # All that is left of a checkpoint in a backward pass is a barrier against sharing work.
        return body(*(lax.optimization_barrier(values) if prevent_cse else values))
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])(*values)


def _shard_map(rules: Rules[V], eqn: Equation, values: list[V]) -> list[V]:
    def apart(values: list[V]) -> tuple[tuple[Any, ...], list[V]]:
        """The values' arrays, which are sharded, and the rest of them, which isn't."""
        arrays, rest = [], []
        for leaves, tree in (jax.tree.flatten(rules.into_shards(value)) for value in values):
            count = 1 + sum(bool(jax.typeof(leaf).ndim) for leaf in leaves[1:])
            arrays.append(leaves[:count])
            # False holds an array's place, since None would change the tree's structure.
            rest.append(jax.tree.unflatten(tree, [False] * count + leaves[count:]))
        return tuple(arrays), rest

    def together(arrays: Sequence[Any], rest: list[V]) -> list[V]:
        flat = zip(arrays, map(jax.tree.flatten, rest), strict=True)
        return [jax.tree.unflatten(tree, own + leaves[len(own) :]) for own, (leaves, tree) in flat]

    mapped = jax.shard_map(
        lambda *inputs: apart(_run(rules, eqn, body_of(eqn), together(*inputs))),
        mesh=eqn.params["mesh"],
        in_specs=(tuple(eqn.params["in_specs"]), jax.P()),
        out_specs=(tuple(eqn.params["out_specs"]), jax.P()),
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
    )
    # We compile it, since an eager `shard_map` supports fewer primitives.
    return together(*jax.jit(mapped)(*apart(values)))


CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(primitives.CALLS, call),
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "remat2": _checkpoint,
    "shard_map": _shard_map,
}
