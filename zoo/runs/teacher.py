"""The teacher that a run's config describes, with shapes in place of its weights.

Without a `teacher_policy`, a named teacher is held in bfloat16. It computes in that if the student
does, and otherwise in float32. `teacher=init` follows the run's policy without its `serving`, but
under delayed fp8 scaling it is held as a named one is.

A teacher needs the student's tokenizer, though its table may be padded differently. A resume needs
the same teacher and keys, and for `init` the same `init_from`.
"""

import dataclasses

from flax import nnx
from jax.sharding import Mesh

import policies
from zoo.config import Run
from zoo.config.run import INIT
from zoo.errors import UserError
from zoo.models import Decoder, ModelConfig, sharding, weights
from zoo.pretrained import huggingface, origins
from zoo.state import as_policy
from zoo.tasks import Preference, Task, Text, chat
from zoo.tasks.distillation import Distillation, FirstWeights, Teacher


def task_of(run: Run, student: Decoder, mesh: Mesh, may_download: bool = True) -> Task:
    """The task that `run` trains with.

    Of a teacher, this reads only the config, and with `may_download` a quantized one's headers.
    """
    if not run.teacher:
        return run.task
    check_student(run)
    teacher: Teacher
    if is_student_at_start(run):
        teacher = FirstWeights(nnx.eval_shape(policy_of(run).apply, student), run.trained)
    else:
        teacher = _frozen(shape_of(run, may_download), policy_of(run))
        try:
            sharding.sharded_shapes(mesh, teacher)
        except UserError as error:
            raise run.error("teacher", f"doesn't suit the mesh: {error}") from None
    return Distillation(
        teacher=teacher, kl_weight=run.teacher_weight, label_weight=run.label_weight
    )


def is_student_at_start(run: Run) -> bool:
    """Whether the teacher is the run's own model on its frozen weights, though never rounded."""
    # The histories of delayed scaling have room for the matmuls of only one pass.
    return run.teacher == INIT and not (run.teacher_policy or run.policy.delayed_recipes)


def policy_of(run: Run) -> policies.Policy:
    """By default a teacher is held in bfloat16, and computes in it only if the student does."""
    if is_student_at_start(run):
        return run.policy.without_serving
    if run.teacher_policy:
        return as_policy(run.teacher_policy)
    if run.policy.compute_dtype == "bfloat16":
        return policies.get("bf16")
    return policies.Policy(frozen="bfloat16")


def check_student(run: Run) -> None:
    if run.teacher == INIT and not run.init_from:
        raise run.error("teacher", "is the model that init_from names; set that too")
    if not can_be_taught(run):
        name = run.task.name
        raise run.error("teacher", f"is for the text and chat tasks, not {name}; leave it out")


def can_be_taught(run: Run) -> bool:
    """Without labels, the rows of pairs are conversations like any others."""
    if isinstance(task := run.task, Preference):
        return not run.label_weight
    return isinstance(task, Text | chat.Chat) and type(task).loss is Task.loss


def shape_of(run: Run, may_download: bool = False) -> ModelConfig:
    """The teacher's config. Refuses a model that can't read the run's rows."""
    try:
        shape = run.model if run.teacher == INIT else _config_of(run.teacher, may_download)
    except UserError as error:
        raise run.error("teacher", f"can't be read: {error}") from None
    if shape.is_encoder:
        raise run.error("teacher", "is an encoder, which predicts no next token; name a decoder")
    if shape.max_length < run.seq_len:
        raise run.error(
            "teacher",
            f"has {shape.max_length:,} positions, too few for seq_len={run.seq_len}; lower that",
        )
    # Propagated scales can't pass through a quantized weight. And if the student goes on with a
    # run's adapters, its teacher has them merged.
    is_merged = run.teacher == INIT and not huggingface.is_published(run.init_from)
    if policy_of(run).propagates or is_merged:
        shape = dataclasses.replace(shape, published_formats=())
    # A teacher has no backward pass, so all that `full` does is to run long rows in tiles.
    return dataclasses.replace(shape, attention=run.model.attention, remat="full")


def _config_of(name: str, may_download: bool) -> ModelConfig:
    if huggingface.is_published(name) and not may_download:
        return huggingface.Published(name).declared
    return origins.read(name).merged


def _frozen(shape: ModelConfig, policy: policies.Policy) -> Decoder:
    """An abstract model under `policy`, with all its weights in the formats for frozen ones."""

    def freeze(model: Decoder) -> Decoder:
        model = policy.apply(model)
        nnx.update(model, policy.freeze(nnx.state(model, nnx.Param)))
        return model

    return nnx.eval_shape(freeze, weights.as_published(weights.abstract(shape)))
