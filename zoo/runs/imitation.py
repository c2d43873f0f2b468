"""The first stage of a fine-tune through a 4-bit format: the model imitates its unrounded start.

The divergence from that start has none of the labels' noise, so it wins back far more of what the
rounding costs. The stage is an ordinary run, in a workdir inside the fine-tune's own.
"""

import dataclasses
import statistics
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from rich.console import Console

from policies.extend import is_published, serving
from zoo import data
from zoo.checkpoints import store, workdir
from zoo.config import Run
from zoo.config.optimizers import OptimizerConfig
from zoo.config.run import INIT
from zoo.errors import UserError
from zoo.models import weights
from zoo.pretrained import origins, served
from zoo.runs import capacity, display, resume, teacher
from zoo.runs.trainer import RunTrainer
from zoo.runtime import atomic, hosts, terminal

FOLDER = "imitation"
_FOUR_BITS = ("q4_0", "int4", "nvfp4")
_MOST_STEPS = 200
# A weight must move by a share of the grid's spacing, and that spacing follows the weights' size.
_RATE_PER_RMS = 1 / 1250
_FOR_ADAPTERS = 8  # An adapter moves its weight by much less than its own step.


def check(run: Run) -> None:
    """Refuses a stage that was asked for and can't be trained."""
    if run.imitation_steps > 0 and not _is_possible(run):
        raise run.error(
            "imitation_steps",
            "needs serving, init_from, and the text, chat or preference task; leave it out",
        )


def trainer_for(trainer: RunTrainer, root: epath.Path) -> RunTrainer | None:
    """The stage that comes before the run in `root`, if it has one. All hosts call it."""
    run = trainer.run
    with hosts.together():
        if not (steps := _steps(run)):
            return None
        begun = resume.saved_run(root / FOLDER)
    if begun and run.imitation_steps < 0:
        steps = begun.steps
    rate = run.imitation_rate or (begun.optimizer.learning_rate if begun else _rate(trainer))
    own = run.optimizer
    # The rate is for updates of the size of Adam's.
    name = "adamw" if own.name in ("sgd", "lion") else own.name
    kept: dict[str, Any] = {key: getattr(own, key) for key in ("variant", "b1", "b2", "eps")}
    optimizer = OptimizerConfig(
        name, learning_rate=rate, weight_decay=0, schedule="linear", warmup_fraction=0.05, **kept
    )
    stage = dataclasses.replace(_without_labels(run), optimizer=optimizer).updated(
        {
            "steps": steps,
            "model": {"dropout": 0, "attention_dropout": 0},
            "checkpoint": {"keep": 1, "keep_best": 0},
            "eval_every": 0,
            "sample_tokens": 0,
            "imitation_steps": 0,
            "wide_forward_steps": 0,
        }
    )
    return RunTrainer(stage, trainer.mesh, trainer.spec.settings.kernel)


def prepared(
    trainer: RunTrainer, dataset: data.Data, root: epath.Path, out: Console
) -> RunTrainer | None:
    """As `trainer_for`, but compiled and announced. All hosts call it.

    A stage that can't fit is left out, unless the user has asked for it.
    """
    if (stage := trainer_for(trainer, root)) is None:
        return None
    with display.compiling(out):
        # A run that can't fit must say so before it spends its time on this stage.
        capacity.checked_need(trainer, dataset)
        try:
            with capacity.as_user_error():
                capacity.check_inputs(stage)
                capacity.checked_need(stage, dataset)
        except UserError as error:
            if trainer.run.imitation_steps > 0:
                raise
            terminal.say(out, f"warning: the first stage, of imitation, is left out: {error.cause}")
            return None
    terminal.say(
        out,
        f"\nFirst the rounded model imitates the unrounded one, with imitation_steps="
        f"{stage.run.steps} and imitation_rate={stage.run.optimizer.learning_rate:g}",
    )
    return stage


def has_run(root: epath.Path) -> bool:
    """Whether the run in `root` began with this stage. All hosts call it."""
    return bool(hosts.from_first((root / FOLDER / workdir.METRICS).exists))


def discard(run: Run, root: epath.Path) -> None:
    """Deletes the stage's checkpoint once the run has its own. Under DPO it is the reference."""
    folder = root / FOLDER / workdir.CHECKPOINTS
    if not (run.policy.serves and hosts.is_first()) or run.is_dpo:
        return
    stage = resume.saved_run(root / FOLDER)
    if stage and not stage.label_weight and store.steps(root / workdir.CHECKPOINTS):
        with atomic.writing(str(folder)):
            folder.rmtree()
            workdir.create(root / FOLDER)


def _without_labels(run: Run) -> Run:
    keys = {"teacher": INIT, "teacher_policy": "", "teacher_weight": 1, "label_weight": 0}
    return run.updated(keys)


def _is_possible(run: Run) -> bool:
    return bool(run.policy.serves and run.init_from) and teacher.can_be_taught(_without_labels(run))


def _steps(run: Run) -> int:
    if run.imitation_steps >= 0:
        return run.imitation_steps
    if not (run.label_weight and _is_possible(run)):
        return 0
    rounding, source = served.rounding(run), origins.read(run.init_from).run
    if not (narrow := set(rounding.used).intersection(_FOUR_BITS)):
        return 0
    # A model that was trained for the format, or published in it, has nothing to win back.
    held = weights.published_shapes(source.model)
    published = {name: weight for name, weight in held.items() if is_published(weight)}
    if narrow <= set(served.rounding(source).used) or serving.kept(rounding.formats, published):
        return 0
    return min(run.steps, _MOST_STEPS)


def _rate(trainer: RunTrainer) -> float:
    run = trainer.run
    source = origins.merged_weights(run.init_from, trainer.mesh, run.model)
    rounded = [source[name].decoded() for name in sorted(served.rounding(run).formats)]
    typical = statistics.median(float(_rms(x.read(at))) for x in rounded for at in x.layers)
    rate = typical * _RATE_PER_RMS * (_FOR_ADAPTERS if run.lora.rank else 1)
    return hosts.gather(float(f"{rate:.2g}"))[0]


@jax.jit
def _rms(part: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(jnp.square(part.astype(jnp.float32))))
