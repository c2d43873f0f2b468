"""`policies.calibrate` for a run: its first weights, its loss, and some of its examples."""

import dataclasses
import itertools

import jax
from flax import nnx

import policies
from policies.extend import MOST_BATCHES, Calibration, calibration, field_of
from zoo import data, models, tasks
from zoo.config import Run
from zoo.errors import UserError
from zoo.models import weights
from zoo.pretrained import loading, origins
from zoo.runs import init_from, setup
from zoo.runtime import terminal

_TOKENS = 2048  # A batch has about this many at most, since one device must hold it.


def calibrate(run: Run, budget: float, field: str | None, targets: int) -> Calibration:
    """Calibrates the run's policy on about as many `targets`, on the first device."""
    if run.policy.frozen and not run.freezes and not (run.policy.serves or run.policy.recipes):
        raise UserError("this run freezes no weight to choose for; set lora.rank or freeze")
    field = field_of(run.policy if run.freezes else run.policy.replace(frozen=None), field)
    run, dataset = setup.read_data(run)
    init_from.check_tokenizer(run, dataset)
    shape = dataclasses.replace(dataset.complete(run.model), remat="full")
    # At its reference, DPO's loss is the same for any model, so the answers' own loss stands in.
    task = tasks.Task() if run.is_dpo else run.task
    batches = _batches(run, dataset, task, targets)
    total = sum(map(task.weight, batches))
    usual = total / len(batches)
    if total < targets / 2:
        terminal.warn(
            f"the data gives only {total:,.0f} targets, so the margin for noise will keep more of "
            "the model wide than it needs; give more data, or a larger --budget"
        )

    def loss(model: models.Model, batch: data.Batch) -> jax.Array:
        """Each target counts alike in the mean over the batches."""
        return task.loss(model, batch)[0] * task.weight(batch) / usual

    model = _first_model(run, shape)
    return calibration(run.policy, loss, model, batches, budget, field, run.trained, verbose=True)


def _batches(run: Run, dataset: data.Data, task: tasks.Task, targets: int) -> list[data.Batch]:
    """Training batches with as many `targets`, or with every example once."""
    rows = max(min(run.batch_size // run.microbatches, _TOKENS // run.seq_len), 1)
    most, found = min(max(len(dataset.train) // rows, 1), MOST_BATCHES), []
    for batch in itertools.islice(dataset.train_batches(rows, run.seed, 0), most):
        found.append(batch)
        if (targets := targets - task.weight(batch)) <= 0:
            break
    return found


def _first_model(run: Run, shape: models.ModelConfig) -> models.Model:
    advice = "which says little of a trained one; train a while, and give that run as init_from"
    if not run.init_from:
        terminal.warn(f"without init_from, this measures a random model, {advice}")
        return models.build(shape, nnx.Rngs(jax.random.key(run.seed)))
    held = origins.held_weights(run.init_from, None)
    found, fresh = weights.transfer(held.merged(), held.run.model, shape, run.seed)
    if fresh:
        terminal.warn(f"this measures a random {' and '.join(fresh)}, {advice}")
    return loading.with_weights(policies.get("fp32"), shape, found)
