"""Where a run starts from: its own newest checkpoint, another run's weights, or nothing."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import jax
from etils import epath

import policies
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.models import huggingface, weights
from zoo.models.config import TRAINING_KEYS
from zoo.run import Run
from zoo.training import checkpoints, sharding, workdir
from zoo.training.checkpoints import DamagedCheckpointError, Manifest
from zoo.training.step import State, Trainer

# With another value for any of these, the saved state or data position would mean something else.
_FIXED = ("seed", "seq_len", "optimizer.name", "optimizer.variant")
_BOOKKEEPING = ("log_", "eval_every", "sample_tokens", "variants", "checkpoint.", "mesh.")


@dataclasses.dataclass(frozen=True)
class Start:
    state: State
    step: int = 0
    examples: int = 0
    damaged: tuple[epath.Path, ...] = ()  # newer checkpoints that were passed over


@dataclasses.dataclass(frozen=True)
class Origin:
    """All about a trained model but its weights. A published one's run has the defaults."""

    run: Run
    tokenizer: str  # "" if it comes with none
    is_published: bool = False
    token_ids: dict[str, Any] = dataclasses.field(default_factory=dict)  # from its config.json


def start(
    trainer: Trainer, folder: epath.Path, fingerprint: str, say: Callable[[str], None]
) -> Start:
    """Reads the checkpoints in `folder`, and changes nothing there."""
    run, errors = trainer.run, {}
    for step in reversed(checkpoints.steps(folder)):
        path = folder / str(step)
        try:
            manifest = checkpoints.read_manifest(path)
            changes = _check_same_run(run, fingerprint, manifest, folder.parent)
            state = checkpoints.restore(path, manifest, trainer.shapes)
        except DamagedCheckpointError as error:
            errors[path] = error
            continue
        for damage in errors.values():
            say(f"warning: {damage}")
        say(f"Resuming from step {step}" + (f", with {', '.join(changes)}" if changes else ""))
        return Start(state, step, manifest.data["examples"], tuple(errors))
    if errors:
        raise UserError(
            f"{next(iter(errors.values()))}, and no whole one is left; "
            "restore it from a copy, or use a new --workdir"
        )
    return Start(trainer.start(run.seed, initial_weights(run, trainer.mesh, say)))


def initial_weights(
    run: Run, mesh: jax.sharding.Mesh, say: Callable[[str], None] = lambda _: None
) -> weights.Weights | None:
    """The float32 weights that `init_from` names, if it is set, with any head that they lack."""
    if not run.init_from:
        return None
    found, source = saved_weights(run.init_from, mesh), origin(run.init_from)
    if not source.tokenizer and run.data.tokenizer == tokenizers.BYTES:
        say(f"warning: {run.init_from} has no tokenizer, so any text is read as bytes")
    found, fresh = weights.transfer(found, source.run.model, run.model, run.seed)
    if fresh:
        say(f"Not from {run.init_from}, so starting afresh: {', '.join(fresh)}")
    return found


def with_initial_model(run: Run, folder: str = "") -> Run:
    """`run` with the model's shape and the tokenizer taken from `init_from`, if that is set."""
    if not run.init_from:
        return run
    try:
        shape = dataclasses.asdict(origin(run.init_from).run.model)
    except UserError:
        if not (folder and checkpoints.steps(workdir.absolute(folder) / workdir.CHECKPOINTS)):
            raise
        # A run that has its own checkpoint in `folder` no longer needs its source.
        own = with_initial_model(dataclasses.replace(run, init_from=folder))
        return dataclasses.replace(own, init_from=run.init_from)
    shape["next_sentence"] &= run.model.next_sentence
    shape["labels"] = run.model.labels or shape["labels"]
    kept = {key: value for key, value in shape.items() if key not in TRAINING_KEYS}
    return with_initial_tokenizer(run).updated({"model": kept})


def with_initial_tokenizer(run: Run) -> Run:
    if not run.init_from or not (own := origin(run.init_from).tokenizer):
        return run
    asked = run.data.tokenizer
    if asked not in (tokenizers.BYTES, own) and (
        tokenizers.load(asked).digest != tokenizers.load(own).digest
    ):
        raise run.data.error("tokenizer", f"isn't the one that {run.init_from} has; leave it out")
    return run.updated({"data": {"tokenizer": own}})


def origin(name: str) -> Origin:
    """What `name` stands for: a Hugging Face name or folder, a workdir, or a checkpoint."""
    if huggingface.is_published(name):
        published = huggingface.Published(name)
        model = published.config
        run = Run(policy="fp32", model=model, seq_len=min(Run.seq_len, model.max_length))
        return Origin(run, name if tokenizers.exists(name) else "", True, published.token_ids)
    path = locate(name)
    run = _saved_run(checkpoints.read_manifest(path))
    if run.data.tokenizer == tokenizers.BYTES:
        # With another vocabulary than the bytes', the ids may have come without any text.
        is_text = run.model.vocabulary == 256
        return Origin(run, tokenizers.BYTES if is_text else "")
    copy = path.parent.parent / workdir.TOKENIZER
    return Origin(run, str(copy) if copy.is_dir() else run.data.tokenizer)


def saved_weights(name: str, mesh: jax.sharding.Mesh | None = None) -> weights.Weights:
    """The float32 weights of the model called `name`, low words included."""
    if huggingface.is_published(name):
        return huggingface.Published(name).weights()
    trainer, state = load(name, mesh)
    return trainer.weights(state)


def locate(name: str) -> epath.Path:
    """The checkpoint `name`, or the newest one in the workdir `name`."""
    path = workdir.absolute(name)
    if (path / "manifest").is_dir():
        return path
    for folder in (path / workdir.CHECKPOINTS, path):
        if found := checkpoints.steps(folder):
            return folder / str(found[-1])
    raise UserError(f"{name} holds no checkpoint; give a run's workdir, or one of its checkpoints")


def load(name: str, mesh: jax.sharding.Mesh | None = None) -> tuple[Trainer, State]:
    """A checkpoint or a workdir's newest, under the policy that wrote it."""
    path = locate(name)
    manifest = checkpoints.read_manifest(path)
    mesh = mesh or sharding.make_mesh(sharding.MeshConfig(), 1, jax.local_devices()[:1])
    trainer = Trainer(_saved_run(manifest), mesh)
    return trainer, checkpoints.restore(path, manifest, trainer.shapes)


def _saved_run(manifest: Manifest) -> Run:
    return Run.from_dict({**manifest.config, "policy": policies.Policy.from_dict(manifest.policy)})


def _check_same_run(run: Run, fingerprint: str, manifest: Manifest, root: epath.Path) -> list[str]:
    """Refuses another run's checkpoint. Gives the changes that a resume may make."""
    saved = _saved_run(manifest)
    if saved.policy != run.policy:
        raise UserError(
            f"{root} was trained under {saved.policy.name} and can't resume under "
            f"{run.policy.name}; "
            f"use a new --workdir, with --config.init_from={root} to keep the weights"
        )
    before, now = _flatten(saved.to_dict()), _flatten(run.to_dict())
    changed = [key for key in now if now[key] != before.get(key) and key != "variants"]
    for key in sorted(changed, key=lambda key: key in ("model.max_length", "model.mlp_width")):
        section, _, name = key.partition(".")
        if key in _FIXED or (section == "model" and name not in TRAINING_KEYS):
            raise UserError(
                f"{root} was trained with {key}={before[key]} and can't resume with {now[key]}; "
                "set it back, or use a new --workdir"
            )
    if manifest.data["fingerprint"] != fingerprint:
        raise UserError(
            f"{root} was trained on other tokens than data.source={run.data.source} gives now; "
            f"use a new --workdir, with --config.init_from={root} to keep the weights"
        )
    if manifest.step > run.steps:
        raise UserError(f"{root} is at step {manifest.step}, past steps={run.steps}; raise steps")
    return [f"{key}={now[key]} (was {before[key]})" for key in changed]


def check_unchanged(run: Run, root: epath.Path) -> None:
    """Refuses a workdir whose run would have trained to other weights than `run` does."""
    path = root / workdir.CONFIG
    if not path.exists():
        return
    before, now = (
        _flatten(Run.from_dict(json.loads(path.read_text())).to_dict()),
        _flatten(run.to_dict()),
    )
    for key, value in now.items():
        if value != before[key] and not key.startswith(_BOOKKEEPING):
            raise UserError(
                f"{root} was trained with {key}={before[key]}, not {value}; "
                "set it back, or use a new --workdir"
            )


def _flatten(config: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        is_section = isinstance(value, dict) and key not in ("policy", "variants")
        flat.update({f"{key}.{k}": v for k, v in value.items()} if is_section else {key: value})
    return flat
