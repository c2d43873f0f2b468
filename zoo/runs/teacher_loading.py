"""Checks that a run's teacher has its vocabulary and hasn't changed, and loads its weights."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from flax import nnx

from policies.extend import is_frozen, is_published, paths, routers
from zoo import data
from zoo.config import Run
from zoo.config.run import INIT
from zoo.data import tokenizers
from zoo.data.tokenizers import Tokenizer
from zoo.errors import UserError
from zoo.models import lazy, sharding, weights
from zoo.models.lazy import Lazy
from zoo.pretrained import bases, narrowing, origins
from zoo.runs import init_from, resume, teacher
from zoo.runs.trainer import RunTrainer
from zoo.runtime import hosts, terminal


def check(run: Run, dataset: data.Data) -> list[str]:
    """Refuses a teacher that doesn't suit the run, without reading its weights. Gives warnings."""
    if not run.teacher and run.label_weight != Run.label_weight:
        raise run.error("label_weight", "weighs the labels against a teacher; set teacher")
    if not run.teacher:
        is_set = run.teacher_policy or run.teacher_weight != Run.teacher_weight
        return ["warning: the teacher_* keys do nothing; set teacher"] if is_set else []
    teacher.check_student(run)
    if run.teacher == INIT:
        return []
    size, ours = teacher.shape_of(run).vocabulary, dataset.tokenizer
    theirs = _tokenizer_of(run.teacher)
    has_own = dataset.vocabulary == ours.vocabulary  # Ready-made ids may come without a tokenizer.
    if theirs and has_own and theirs.digest != ours.digest:
        raise _other_vocabulary(run, _first_difference(theirs, ours))
    if theirs and has_own and ours.fits(size):
        return []
    if size != (own_size := dataset.complete(run.model).vocabulary):
        raise _other_vocabulary(run, f"it has {size:,} tokens, and the student {own_size:,}")
    lacking = "the run" if theirs else run.teacher
    return [f"warning: {lacking} has no tokenizer, so only the vocabularies' sizes are compared"]


@contextlib.contextmanager
def loaded(
    trainer: RunTrainer, dataset: data.Data, root: epath.Path, say: terminal.Say
) -> Iterator[data.Data]:
    """Lends `trainer` its teacher's weights, if it has one. All hosts call it.

    It yields `dataset` with the teacher in its provenance, for checkpoints to record.
    """
    run = trainer.run
    with hosts.together():
        saved = resume.newest_manifest(root)
        began = origins.saved_run(saved) if saved else run
    _check_same_kind(run, began, root)
    if not run.teacher:
        yield dataset
        return
    if saved and (base := bases.in_role(saved, "teacher")):
        name, fields = hosts.from_first(lambda: _found_again(run, base, root)), vars(base)
    else:
        name = run.init_from if run.teacher == INIT else run.teacher
        fields = hosts.from_first(lambda: vars(bases.identify(name)))
    say(f"Teacher: {name}")
    if teacher.is_student_at_start(run):
        start = trainer.with_start(init_from=name, init_dither=began.init_dither)
        found = init_from.first_weights(start)
    else:
        found = _weights_of(name, trainer)
    trainer.objective.lent["teacher"] = _filled(trainer, found)
    try:
        yield dataclasses.replace(dataset, provenance=dataset.provenance | {"teacher": fields})
    finally:
        del trainer.objective.lent["teacher"]  # `compare` keeps its trainers, and needs the room.


def _tokenizer_of(name: str) -> Tokenizer | None:
    origin = origins.read(name)
    if origin.tokenizer:
        return tokenizers.load(origin.tokenizer)
    return tokenizers.load(tokenizers.BYTES) if init_from.has_learned_bytes(origin) else None


def _first_difference(theirs: Tokenizer, ours: Tokenizer) -> str:
    first, second = (set(each.backend().get_vocab().items()) for each in (theirs, ours))
    index = min(index for _, index in first ^ second)
    tokens = (each.backend().id_to_token(index) for each in (theirs, ours))
    there, here = ("unused" if token is None else repr(token) for token in tokens)
    return f"the id {index} is {there} in its tokenizer, and {here} in {ours.name}"


def _other_vocabulary(run: Run, cause: str) -> UserError:
    remedy = "choose a teacher with the student's tokenizer"
    if not run.init_from:
        remedy += ", or name the teacher's as data.tokenizer"
    return run.error("teacher", f"has another vocabulary: {cause}; {remedy}")


def _check_same_kind(run: Run, began: Run, root: epath.Path) -> None:
    """A teacher that has moved may have another name, since its weights identify it."""
    names = (run.teacher, began.teacher)
    if run.teacher != began.teacher and ("" in names or INIT in names):
        raise UserError(
            f"{root} was trained with teacher={began.teacher!r} and can't resume with "
            f"{run.teacher!r}; set it back, or use a new --workdir"
        )


def _found_again(run: Run, base: bases.Base, root: epath.Path) -> str:
    """The model that has the teacher's weights. In a workdir, it may be an earlier checkpoint."""
    if run.teacher != INIT:
        base = bases.Base(run.teacher, base.fingerprint)
    if found := base.find(run.init_from if run.teacher == INIT else ""):
        return found
    raise UserError(
        f"the teacher {base.name} is gone, or has other weights than {root} began with; put them "
        f"back, or use a new --workdir, with --config.init_from={root} to keep the weights"
    )


def _weights_of(name: str, trainer: RunTrainer) -> dict[str, Lazy]:
    """The weights of the model `name`. Those that bfloat16 will round are as in its export."""
    model, policy = trainer.objective.abstract["teacher"], teacher.policy_of(trainer.run)
    held = origins.held_weights(name, trainer.mesh)
    merged = held.merged()
    exact = weights.regrouped(merged, model.config)
    narrow = exact
    if "bfloat16" in (policy.param_dtype, policy.compute_dtype) or policy.frozen:
        rounded = {
            key: w if is_published(w.like) else narrowing.in_bfloat16(held, key, w)
            for key, w in merged.items()
        }
        narrow = weights.regrouped(rounded, model.config)
    places = weights.by_name(sharding.param_shardings(trainer.mesh, weights.abstract(model.config)))
    found = {}
    for key, like in paths.by_name(nnx.state(model, nnx.Param)).items():
        dtypes = (like.dtype, routers.settings(policy, key).compute_dtype)
        source = narrow if "bfloat16" in dtypes and not is_frozen(like) else exact
        found[key] = source[key].placed(places[key])
    return found


def _filled(trainer: RunTrainer, found: Mapping[str, Lazy]) -> Any:
    """The teacher's state on the mesh. A new adapter isn't in `found`, and stays zero."""
    model, policy = trainer.objective.abstract["teacher"], teacher.policy_of(trainer.run)
    shapes = paths.by_name(sharding.sharded_shapes(trainer.mesh, model))

    def encoder(name: str) -> lazy.Encode | None:
        if is_published(like := shapes[name]) or isinstance(like, jax.ShapeDtypeStruct):
            return None  # `fill` itself casts to a plain dtype.
        if is_frozen(like):
            return lambda part: policy.freeze({name: part.astype(jnp.float32)})[name]
        return policy.at(name).cast

    taken = {
        name: found[name] if is_published(shapes[name]) else found[name].decoded()
        for name in sorted(shapes.keys() & found.keys())
    }
    arrays = lazy.fill_all(shapes, taken, encoder)
    state = nnx.state(weights.filled(model, weights.by_name(arrays)))
    return jax.device_put(state, trainer.objective.side_shardings["teacher"])
