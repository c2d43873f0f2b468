"""`calibrate`: measures, chooses, and checks the choice by evaluating it.

A site's variance says how it compares with the others, but not how many nats it costs. One
evaluation of the policy as it is gives that factor. The variance is also the square of the noise
in a measured gap, so the choice keeps one standard deviation below the budget.
"""

import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np
from flax import nnx

from policies.calibration import choice, probe, sites
from policies.calibration.ladders import LADDERS, Ladder, Weights
from policies.calibration.sites import Place
from policies.compute import frozen
from policies.errors import PolicyError, check_choice
from policies.policy import Policy
from policies.tracing import Function, ModelOrParams, PyTree, calls, paths, stacks
from policies.training.gradients import loss_and_aux

# The nats that a squared relative error of 1 in every gradient counts as. NVFP4's backward pass
# has about 0.06, and its paper finds that this costs a run about 0.007 nats.
_GRADIENT_NATS = 0.1
_MOST_CHECKS = 3
MOST_BATCHES = 1024


@dataclasses.dataclass(frozen=True)
class Calibration:
    """What `calibration` found. Print it for a map of the layers.

    Attributes:
      policy: the chosen policy.
      cost: in nats: the size of the gap in its loss, as evaluated, plus an estimate for the errors
        in its gradients.
      speedup: the rate of its matmuls' arithmetic over bfloat16's; 1 if weights were calibrated.
      bytes_per_weight: the mean over the weights that were calibrated; None if matmuls were.
      map: a row for each kind of matmul, with its format in each layer.
    """

    policy: Policy
    cost: float
    speedup: float
    bytes_per_weight: float | None
    map: str

    def __str__(self) -> str:
        gain = f"its arithmetic is {self.speedup:.2f} times as fast as bfloat16's"
        if self.bytes_per_weight is not None:
            gain = f"a weight takes {self.bytes_per_weight:.2f} bytes"
        return f"{self.map}\n\nThe policy costs {self.cost:.4f} nats, and {gain}."


def calibrate(
    policy: Policy,
    loss_fn: Function,
    model: ModelOrParams,
    batches: Iterable[PyTree],
    budget: float = 0.01,
    *,
    field: str | None = None,
    wrt: nnx.filterlib.Filter = None,
    verbose: bool = True,
) -> Policy:
    """Widens the matmuls or the weights that cost a policy most, until it is within a budget.

    It takes about four passes over the batches, however many layers there are, and compiles each.
    Of the choices within the budget, it takes the one with the fastest arithmetic, or for `frozen`
    and `serving` the fewest bytes. It leaves a margin for noise, which more batches make smaller.

    A model from outside the zoo that scans over its layers gets one choice for them all.

    Args:
      policy: the narrowest policy to consider. What it spares stays spared, but a recipe's
        `wide_layers` may take a recipe that is wider than that one.
      loss_fn: `loss_fn(model, batch)` returns a mean loss, or that and more. If it requires more
        arguments, each batch is a tuple of those.
      model: a trained NNX model with unrounded weights, or a pytree of parameters. It is not
        modified.
      batches: up to 1,024 of them. A few thousand targets in all are enough.
      budget: the most that the loss may move, which for a cross-entropy is in nats.
      field: what to choose: "serving", "frozen" or "fp8". By default, the first that is set.
      wrt: the NNX variables that will train, as for `prepare`. By default all do, but for `frozen`
        only `nnx.LoRAParam`s.
      verbose: whether to show the progress and the map, on stderr.

    Returns:
      `policy`, with any overrides that it needs.

    Examples:
      >>> import jax.numpy as jnp, policies
      >>> def loss(params, x):
      ...     return jnp.sum(x @ params["exact"] + x @ params["rough"])
      >>> params = {"exact": jnp.eye(2), "rough": jnp.array([[1.0, 1.06], [0.53, 0.53]])}
      >>> policy, batches = policies.Policy(fp8=policies.Fp8()), [jnp.ones((1, 2))]
      >>> found = policies.calibrate(policy, loss, params, batches, 1e-4, verbose=False)
      >>> [override.pattern for override in found.overrides]
      ['rough']
    """
    found = calibration(policy, loss_fn, model, batches, budget, field, wrt, verbose)
    if verbose:
        print(found, file=sys.stderr)
    return found.policy


def calibration(
    policy: Policy,
    loss_fn: Function,
    model: ModelOrParams,
    batches: Iterable[PyTree],
    budget: float,
    field: str | None,
    wrt: nnx.filterlib.Filter,
    verbose: bool,
) -> Calibration:
    """As `calibrate`, with the figures and the map."""
    if (
        isinstance(budget, bool)
        or not isinstance(budget, int | float | np.number)
        or not budget >= 0
    ):
        raise PolicyError(f"budget={budget!r} must be a number from 0")
    field = field_of(policy, field)
    if wrt is None:
        wrt = nnx.LoRAParam if field == "frozen" else nnx.Param
    passes = _Passes(loss_fn, stacks.cut(model, policy.patterns), _listed(batches), wrt, verbose)
    ladder = LADDERS[field](policy, passes.params, passes.trained(field))
    measured = passes.probed(ladder)
    found = measured.sites
    if all(len(site.rungs) == 1 for site in found):
        raise PolicyError(
            f"{field} narrows no matmul of this loss, so there is nothing to choose; the policy "
            "may spare them all, or the model's weights may be quantized already"
        )
    reference = passes.loss(ladder.wide, field, "Evaluating the wide model")
    if not math.isfinite(reference):
        raise PolicyError(f"the wide model's loss is {reference}, so no gap can be measured")

    def gap_of(candidate: Policy, label: str) -> float:
        return abs(passes.loss(candidate, field, label) - reference)

    passed = [_result(ladder, measured, *x) for x in _within(budget, ladder, found, gap_of)]
    return min(passed, key=lambda each: each.bytes_per_weight or -each.speedup)


def _within(
    budget: float, ladder: Ladder, found: list[sites.Site], gap_of: Callable[[Policy, str], float]
) -> Iterator[tuple[Policy, dict[Place, int], float]]:
    """The policies that prove to be within the budget, each with its rungs and its cost."""
    narrowed = sum(site.flops for site in found if len(site.rungs) > 1) or 1
    variances = {site.place: site.variance for site in found}
    of_gradients = {s.place: _GRADIENT_NATS * s.gradient_error * s.flops / narrowed for s in found}
    top = {site.place: len(site.rungs) - 1 for site in found}
    yield ladder.wide, top, 0.0

    own = {site.place: site.own for site in found}
    chosen, allowance = own, math.inf
    for _ in range(1 + _MOST_CHECKS):
        policy, is_own = ladder.policy_for(found, chosen), chosen == own
        gap = gap_of(policy, "Evaluating the policy as it is" if is_own else "Checking the choice")
        noise, cost = math.sqrt(_total(variances, chosen)), gap + _total(of_gradients, chosen)
        # We have left a margin for noise in our own choices, but not in the user's policy.
        if cost + is_own * noise <= budget:
            yield policy, chosen, cost
            # The user's policy may have wide last layers, which could be faster.
            if not (is_own and any(own.values())):
                return
        if not math.isfinite(gap + noise):
            return
        factor = (gap + noise) / noise**2 if noise else 0
        # After a failed check the allowance must shrink, or the next choice could fail as narrowly.
        allowance = min(budget - _margin(budget, factor, noise), 0.8 * allowance)
        costs = {place: factor * variances[place] + of_gradients[place] for place in top}
        last, chosen = chosen, choice.cheapest(ladder, found, costs, allowance)
        if chosen in (top, last, own):
            return


def _margin(budget: float, factor: float, noise: float) -> float:
    """The noise in the gap of a choice that uses up the budget, and at most today's `noise`.

    That choice costs `factor * margin**2`, so we solve `factor * margin**2 + margin = budget`.
    """
    return min(noise, 2 * budget / (1 + math.sqrt(1 + 4 * factor * budget)))


def field_of(policy: Policy, field: str | None) -> str:
    """The field to calibrate: `field`, or the first that narrows anything."""
    if not isinstance(policy, Policy):
        raise PolicyError(f"calibrate takes a Policy, such as policies.get(NAME), not {policy!r}")
    parts, wide = (policy, *policy.overrides), (None, "inherit", "bfloat16")
    used = [name for name in LADDERS if any(getattr(part, name) not in wide for part in parts)]
    if field is not None:
        check_choice("field", field, LADDERS)
    if not used or field not in (None, *used):
        raise PolicyError(
            f"{policy.name} sets no {field or 'fp8, frozen or serving'}, so there is nothing to "
            "choose; start from a policy such as collage_fp8, collage_nvfp4 or collage_qlora"
        )
    return field or used[0]


@dataclasses.dataclass
class _Passes:
    """Runs a loss over the batches, and shows how far it is."""

    loss_fn: Function
    model: ModelOrParams
    batches: Sequence[PyTree]
    wrt: nnx.filterlib.Filter
    verbose: bool

    @property
    def params(self) -> PyTree:
        return nnx.state(self.model, nnx.Param) if calls.is_object(self.model) else self.model

    def trained(self, field: str) -> set[str]:
        if calls.is_object(self.model):
            return set(paths.weights(nnx.state(self.model, self.wrt)))
        return set() if field == "frozen" else set(paths.weights(self.model))

    def probed(self, ladder: Ladder) -> probe.Measured:
        batches = self._shown("Measuring each matmul")
        return probe.measure(ladder, self._loss, self.model, batches, stacks.cuttable(self.model))

    def loss(self, policy: Policy, field: str, label: str) -> float:
        """The mean loss under `policy`, with the weights held as it holds them."""
        model = stacks.cut(self.model, policy.patterns)
        if calls.is_object(model):
            model = nnx.clone(model, graph=True)
            frozen.freeze_others(policy, model, self.wrt)
            if policy.propagates:
                nnx.update(model, policy.cast(nnx.state(model, nnx.Param)))
        elif field == "frozen":
            model = policy.freeze(model)
        elif policy.propagates:
            model = policy.cast(model)
        run = probe.compiled(policy.transform(self._loss), model)
        return float(np.mean([float(run(batch)) for batch in self._shown(label)]))

    def _loss(self, model: ModelOrParams, batch: PyTree) -> jax.Array:
        try:
            inspect.signature(self.loss_fn).bind(model, batch)
            arguments = [batch]
        except TypeError:
            arguments = list(batch) if isinstance(batch, tuple | list) else [batch]
        result = self.loss_fn(model, *arguments)
        return loss_and_aux(result[0] if isinstance(result, tuple) else result, False)[0]

    def _shown(self, label: str) -> Iterator[PyTree]:
        show = functools.partial(print, file=sys.stderr, flush=True)
        is_live = self.verbose and sys.stderr.isatty()
        if self.verbose and not is_live:
            show(label)
        for number, batch in enumerate(self.batches, 1):
            if is_live:
                show(f"\r{label}: batch {number} of {len(self.batches)}", end="")
            yield batch
        if is_live:
            show()


def _listed(batches: Iterable[PyTree]) -> list[PyTree]:
    if isinstance(batches, Mapping) or paths.is_array(batches):
        raise PolicyError("calibrate takes several batches; put a single one in a list")
    found = [batch for _, batch in zip(range(MOST_BATCHES + 1), batches, strict=False)]
    if not found:
        raise PolicyError("there are no batches to calibrate on; an iterator may have been used up")
    if len(found) > MOST_BATCHES:
        raise PolicyError(
            f"calibrate takes up to {MOST_BATCHES:,} batches; cut them with itertools.islice"
        )
    return found


def _total(figures: Mapping[Place, sites.Figures], chosen: Mapping[Place, int]) -> float:
    return float(sum(figures[place][rung] for place, rung in chosen.items()))


def _result(
    ladder: Ladder,
    measured: probe.Measured,
    policy: Policy,
    chosen: Mapping[Place, int],
    cost: float,
) -> Calibration:
    found = measured.sites
    rungs = {site.place: site.rungs[chosen[site.place]] for site in found}
    labels = {
        site.place: (".", "wide") if rung == site.rungs[-1] else ladder.label(rung)
        for site, rung in zip(found, rungs.values(), strict=True)
    }
    drawn = sites.drawn(found, labels)
    if isinstance(ladder, Weights):
        found = [site for site in found if len(site.rungs) > 1]
        size = sum(ladder.price(site, rungs[site.place]) for site in found)
        count = sum(ladder.size(site) for site in found)
        return Calibration(policy, cost, 1.0, size / count, drawn)
    others = 3 * max(measured.flops - sum(site.flops for site in found), 0)
    wide = others + sum(ladder.price(site, None) for site in found)
    narrow = others + sum(ladder.price(site, rungs[site.place]) for site in found)
    return Calibration(policy, cost, wide / narrow, None, drawn)
