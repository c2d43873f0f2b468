"""The `optimizer.*` config keys, and the Optax optimizer and schedule that they describe."""

import dataclasses
from typing import Any

import jax
import optax
from flax import nnx

import policies
from zoo.models.layers import axes_of, unstacked
from zoo.runtime.settings import Section

NAMES = ("adamw", "collage_adamw", "lion", "sgd", "muon")
SCHEDULES = ("cosine", "linear", "constant", "wsd")


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Section):
    """The `optimizer.*` keys, which docs/config.md describes."""

    prefix = "optimizer."

    name: str = "adamw"
    variant: str = "plus"  # of collage_adamw
    learning_rate: float = 3e-3
    b1: float = 0.9
    b2: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.1
    warmup_steps: int = 40
    decay_steps: int = 0  # where the decay ends; 0: the run's last step
    final_fraction: float = 0.1
    clip_norm: float = 1.0  # 0: no clipping
    schedule: str = "cosine"  # what follows the warm-up
    decay_fraction: float = 0.2  # the share of the steps in which wsd decays
    warmup_fraction: float = 0.0  # the share of the steps that warm up; 0: `warmup_steps`

    def check(self) -> None:
        self.require_one_of("name", NAMES)
        self.require_one_of("variant", ["light", "plus"])
        self.require_one_of("schedule", SCHEDULES)
        self.require_fraction("b1", "b2", "warmup_fraction")
        if not 0 < self.decay_fraction <= 1:
            raise self.error("decay_fraction", "must be more than 0 and at most 1")
        self.require_at_least(0, "learning_rate", "eps", "weight_decay", "final_fraction")
        self.require_at_least(0, "warmup_steps", "decay_steps", "clip_norm")

    def warmup(self, steps: int) -> int:
        """How many steps warm up, in a run of `steps`."""
        return round(self.warmup_fraction * steps) if self.warmup_fraction else self.warmup_steps


def schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """The learning rate by step: a linear warm-up from 0, and then `config.schedule`."""
    peak, final = config.learning_rate, config.learning_rate * config.final_fraction
    warmup = config.warmup(steps)
    end = max(config.decay_steps or steps, warmup + 1)
    if config.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(0.0, peak, warmup, end, final)
    top = warmup  # the last step at the peak
    if config.schedule == "wsd":
        top = max(end - max(round(config.decay_fraction * end), 1), warmup)
    last = peak if config.schedule == "constant" else final
    parts = optax.linear_schedule(0.0, peak, warmup), optax.constant_schedule(peak)
    return optax.join_schedules(
        [*parts, optax.linear_schedule(peak, last, end - top)], [warmup, top]
    )


def schedule_warnings(config: OptimizerConfig, steps: int, length: str = "") -> list[str]:
    """The ways in which the schedule isn't what its keys suggest.

    `length` is the setting that `steps` followed from, if there is one.
    """
    warmup, end = config.warmup(steps), config.decay_steps or steps
    key = "warmup_fraction" if config.warmup_fraction else "warmup_steps"
    setting = f"optimizer.{key}={getattr(config, key)}"
    if warmup >= steps:
        return [
            f"warning: the run ends within its warm-up, at {(steps - 1) / warmup:.0%} of the "
            f"learning rate; lower {setting}, or raise {length or f'steps={steps}'}"
        ]
    if config.schedule != "constant" and end <= warmup:
        return [
            f"warning: the learning rate falls to its last value right after the warm-up; "
            f"raise optimizer.decay_steps={config.decay_steps} past {setting}"
        ]
    if config.schedule == "wsd" and warmup >= end - round(config.decay_fraction * end):
        return [
            f"warning: the schedule has no stable phase; lower {setting}, "
            f"or optimizer.decay_fraction={config.decay_fraction}"
        ]
    return []


def build(
    config: OptimizerConfig,
    steps: int,
    model: nnx.Module,
    groups: int = 1,
    wrt: nnx.filterlib.Filter = nnx.Param,
) -> optax.GradientTransformation:
    """The optimizer for `model`'s parameters in `wrt`. Weight decay applies to matrices only.

    Gradient release updates the parameters in several `groups`. Each group is then clipped on
    its own, to an equal share of `clip_norm`.
    """
    rate, params = schedule(config, steps), nnx.state(model, wrt)
    decays = _by_axes(params, lambda axes: len(axes) > 1)
    moments: dict[str, Any] = {"b1": config.b1, "b2": config.b2}
    decay: dict[str, Any] = {"weight_decay": config.weight_decay, "mask": decays}
    match config.name:
        case "adamw":
            tx = optax.adamw(rate, eps=config.eps, **moments, **decay)
        case "collage_adamw":
            tx = policies.collage_adamw(
                rate, eps=config.eps, variant=config.variant, **moments, **decay
            )
        case "lion":
            tx = optax.lion(rate, **moments, **decay)
        case _:
            direction = optax.trace(config.b1) if config.name == "sgd" else _muon(config, params)
            decayed = optax.add_decayed_weights(**decay)
            tx = optax.chain(direction, decayed, optax.scale_by_learning_rate(rate))
    limit = config.clip_norm / groups**0.5
    return optax.chain(optax.clip_by_global_norm(limit) if limit else optax.identity(), tx)


def _muon(config: OptimizerConfig, params: Any) -> optax.GradientTransformation:
    """Muon for each layer's hidden matrices, at the size of Adam's updates; Adam for the rest."""

    def label(axes: list[str]) -> str:
        return "muon" if len(axes) > 1 and set(axes) <= {"embed", "heads", "mlp"} else "adam"

    def last_two(params: Any) -> Any:
        return jax.tree.map(
            lambda w: optax.contrib.MuonDimensionNumbers(w.ndim - 2, w.ndim - 1), params
        )

    def like_adam(update: jax.Array, _: Any) -> jax.Array:
        return update * 0.2 * max(update.shape[-2:]) ** 0.5

    muon = optax.chain(
        optax.contrib.scale_by_muon(beta=config.b1, weight_dimension_numbers=last_two),
        optax.stateless_with_tree_map(like_adam),
    )
    adam = optax.scale_by_adam(config.b1, config.b2, config.eps)
    return optax.multi_transform({"muon": muon, "adam": adam}, _by_axes(params, label))


def _by_axes(params: Any, fn: Any) -> Any:
    """Maps `fn` over each parameter's own axis names. A stack of biases is no matrix."""
    return jax.tree.map(
        lambda param: fn(unstacked(axes_of(param))),
        params,
        is_leaf=lambda node: isinstance(node, nnx.Variable),
    )
