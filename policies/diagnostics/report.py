"""What a policy really does to a training step, from the traced program and the real state."""

import dataclasses
import re
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from policies.compute import grouped, scopes
from policies.compute.serving.primitive import ROUND, rounding_of
from policies.diagnostics.memory import Memory, memory
from policies.diagnostics.saved import Saved, saved_in
from policies.errors import EscapedMatmulWarning, PolicyError
from policies.optimizers import step
from policies.optimizers.gradients import Gradients
from policies.optimizers.kernels import Update
from policies.optimizers.state import OptimizerOrState, params_of, state_of
from policies.optimizers.wrapper import Wrapped, check_wrapped
from policies.scaling.transform import FALLBACK
from policies.spec.base import PRESETS
from policies.tracing import (
    Equation,
    Function,
    ModelOrParams,
    PyTree,
    calls,
    interpreter,
    paths,
    primitives,
)
from policies.training.gradients import value_and_grad


@dataclasses.dataclass(frozen=True)
class Matmul:
    """One matmul or convolution of the step. One inside a scan stands for all its iterations.

    Attributes:
      path: the weight that it reads, or else its module. In a model other than the first, it
        starts with that model's name.
      direction: "forward", "backward", or "recomputed" for rematerialisation.
      operands: the dtypes of its two operands.
      result: the dtype of its result.
      escaped: whether it runs as it was written, and not as the policy says.
      source: the line of the user's code.
      policy: the preset that it follows, or "custom"; empty if it escaped or is in a kernel.
    """

    path: str
    direction: str
    operands: tuple[str, str]
    result: str
    escaped: bool
    source: str
    policy: str = ""


@dataclasses.dataclass(frozen=True)
class Report:
    """What `report` found in a training step. Print it for tables.

    Attributes:
      policy: the policy's name.
      matmuls: every matmul and convolution of both passes.
      memory: the bytes that training holds.
      fallbacks: each primitive that has no scale rule, with the line of the user's code.
      updates: which kernel updates each weight; empty if the optimizer needs extra arguments,
        or isn't known.
      saved: the activations that one microbatch keeps for its backward pass, largest first.
      served: each weight that `serving` rounds, with its format.
    """

    policy: str
    matmuls: tuple[Matmul, ...]
    memory: Memory
    fallbacks: tuple[tuple[str, str], ...]
    updates: tuple[Update, ...] = ()
    saved: tuple[Saved, ...] = ()
    served: tuple[tuple[str, str], ...] = ()

    @property
    def saved_bytes(self) -> int:
        """The bytes of all that is `saved`, over all devices."""
        return sum(array.bytes for array in self.saved)

    @property
    def escaped(self) -> tuple[Matmul, ...]:
        """The matmuls that run as they were written, and not as the policy says."""
        return tuple(matmul for matmul in self.matmuls if matmul.escaped)

    def __str__(self) -> str:
        matmuls = [
            (m.path or "-", m.direction, " x ".join(m.operands), m.result, m.policy)
            for m in self.matmuls
        ]
        roles = [
            (role, ", ".join(self.memory.dtypes[role]), f"{size:.2f}")
            for role, size in self.memory.by_role.items()
        ]
        total = ("total", "", f"{self.memory.bytes_per_parameter:.2f}")
        escaped = [f"  {m.direction}, {' x '.join(m.operands)}, {m.source}" for m in self.escaped]
        lines = [
            f"Policy {self.policy}, {self.memory.parameters:,} parameters\n",
            _table([("matmul", "pass", "operands", "result", "policy"), *matmuls]),
            _table([("role", "dtypes", "bytes a parameter"), *roles, total]),
        ]
        if self.served:
            lines.append(_table([("weight", "served in"), *self.served]))
        if self.updates:
            lines.append(_table([("weight", "update", "why not Pallas"), *self.updates]))
        lines.append(_table([("saved", "dtype", "shape", "bytes", "source"), *self._saved_rows()]))
        lines += [f"Escaped matmuls: {len(escaped)}", *escaped]
        if self.fallbacks:
            lines.append("Without a scale rule, run in float32 and measured:")
            lines += [f"  {primitive}, {source}" for primitive, source in self.fallbacks]
        if self.memory.unrecognised:
            lines.append("Unrecognised optimizer state, kept in float32:")
            lines += [f"  {name}" for name in self.memory.unrecognised]
        return "\n".join(lines)

    def _saved_rows(self) -> list[tuple[str, ...]]:
        """A row for each array with 1% of the bytes, and one for all the others."""
        total = self.saved_bytes
        large = [array for array in self.saved if 100 * array.bytes >= total]
        rows = [(a.path or "-", a.dtype, str(list(a.shape)), a.bytes, a.source) for a in large]
        if small := self.saved[len(large) :]:
            rows.append((f"{len(small)} smaller", "", "", sum(a.bytes for a in small), ""))
        rows.append(("total", "", "", total, ""))
        return [(*first, f"{size:,}", source) for *first, size, source in rows]


def report(
    loss_fn: Function,
    model: ModelOrParams,
    optimizer: OptimizerOrState,
    *batch: PyTree,
    has_aux: bool = False,
    microbatches: int = 1,
    tx: Wrapped | None = None,
    **kwargs: object,
) -> Report:
    """Shows what a policy does to a training step.

    It traces `policy.value_and_grad(loss_fn)(model, optimizer, *batch)` under the policy that made
    `optimizer`, and doesn't run it.

    Args:
      loss_fn: as for `policy.value_and_grad`.
      model: an NNX model, or a pytree of parameters.
      optimizer: its `Optimizer`, or for a pytree its `PolicyState`.
      *batch: the other arguments of `loss_fn`.
      has_aux: whether `loss_fn` returns `(loss, aux)`.
      microbatches: as for `policy.value_and_grad`.
      tx: for a pytree, the result of `policy.wrap`, to learn which kernel updates each weight.
      **kwargs: the keyword arguments of `loss_fn`.

    Returns:
      The `Report`.

    Examples:
      >>> import jax.numpy as jnp, optax, policies
      >>> params, x = {"w": jnp.ones((2, 2))}, jnp.ones((2, 2))
      >>> state = policies.get("mixed_bf16").wrap(optax.sgd(0.1)).init(params)
      >>> first = policies.report(lambda p, x: jnp.sum(x @ p["w"]), params, state, x).matmuls[0]
      >>> first.path, first.direction, first.operands
      ('w', 'forward', ('bfloat16', 'bfloat16'))
    """
    policy = state_of(optimizer).policy
    loss_and_grads = value_and_grad(policy, loss_fn, has_aux, microbatches, None)
    call = calls.Call((model, optimizer, *batch), kwargs)
    updates: list[Update] = []
    if tx is not None:
        check_wrapped(tx, policy)

    def flat(*inputs: PyTree) -> Any:
        _, args, keywords = call.rebuild(*inputs)
        result, grads = loss_and_grads(*args, **keywords)
        updates[:] = _updates(args[0], args[1], grads, tx)
        return result, grads

    inputs = call.inputs
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EscapedMatmulWarning)
        jaxpr = jax.make_jaxpr(flat)(*inputs)
    rules = _Recorder()
    jax.eval_shape(
        lambda leaves: interpreter.evaluate(rules, jaxpr, leaves), jax.tree.leaves(inputs)
    )
    held = memory(model, optimizer, microbatches=microbatches)
    matmuls, fallbacks = tuple(rules.matmuls.values()), tuple(rules.fallbacks)
    served = tuple(sorted(rules.served))
    return Report(policy.name, matmuls, held, fallbacks, tuple(updates), saved_in(jaxpr), served)


def _updates(
    model: ModelOrParams, optimizer: OptimizerOrState, grads: PyTree, tx: Wrapped | None
) -> list[Update]:
    tx = optimizer.tx if isinstance(optimizer, nnx.Optimizer) else tx
    if not isinstance(tx, Wrapped):
        return []
    params, state = params_of(model, optimizer), state_of(optimizer)
    by_name = step.gradients_by_name(Gradients.checked(grads, tx.policy).tree, params)
    found: list[Update] = []

    def describe() -> None:
        weights = step.propose(tx.inner, by_name, state, params, {}).weights
        found.extend(map(tx.kernels.describe, weights))

    try:
        jax.eval_shape(describe)  # It gets a trace of its own, so that its matmuls aren't listed.
    except PolicyError:
        raise
    except (TypeError, ValueError, KeyError):  # The optimizer needs extra arguments.
        return []
    return found


class _Recorder(interpreter.Rules[Any]):
    """Lists the matmuls, the served weights and the scale fallbacks of a jaxpr as it runs."""

    def __init__(self) -> None:
        # The key is the equation, since JAX may trace a loop's body twice.
        self.matmuls: dict[tuple[int, str], Matmul] = {}
        self.fallbacks: dict[tuple[str, str], None] = {}
        self.served: set[tuple[str, str]] = set()

    def apply(self, eqn: Equation, values: list[Any]) -> list[Any]:
        stack = self.stack_at(eqn)
        if paths.scope_of(stack).endswith(FALLBACK + eqn.primitive.name):
            self.fallbacks[eqn.primitive.name, interpreter.user_line(eqn)] = None
        if eqn.primitive is ROUND:
            self.served.add((rounding_of(eqn).name, rounding_of(eqn).format.name))
        if eqn.primitive.name in primitives.MATMULS:
            self._record(eqn, stack)
        elif eqn.primitive.name not in primitives.CUSTOM_DERIVATIVES:
            for inner in interpreter.matmuls_inside(eqn):
                self._record(inner, f"{stack}/{inner.source_info.name_stack}")
        return super().apply(eqn, values)

    def _record(self, eqn: Equation, stack: str) -> None:
        left, right = (var.aval.dtype.name for var in eqn.invars[:2])
        if eqn.primitive is grouped.PRIMITIVE and grouped.widens_kernels(eqn):
            right = left
        if not paths.is_float(eqn.outvars[0].aval) and scopes.MATMUL not in stack:
            return
        direction = "backward" if "transpose(" in stack else "forward"
        path, _, within = paths.scope_of(stack).partition(scopes.MATMUL)
        model = re.findall(f"{scopes.MODEL}(.*?):", stack)[-1:]
        policy = within.strip("/").partition("/")[0]
        self.matmuls[id(eqn), stack] = Matmul(
            path="/".join([*model, path]).rstrip("/"),
            direction="recomputed" if "rematted_computation" in stack else direction,
            operands=(left, right),
            result=eqn.outvars[0].aval.dtype.name,
            escaped=scopes.MATMUL not in stack and not scopes.has(stack, scopes.FLOAT32),
            source=interpreter.user_line(eqn),
            policy=policy if policy in (*PRESETS, "custom") else "",
        )


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines) + "\n"
