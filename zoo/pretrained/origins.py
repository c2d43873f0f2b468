"""What a trained model's name stands for: a Hugging Face model, a workdir, or a checkpoint."""

import dataclasses

import jax
import numpy as np
from etils import epath

import policies
from zoo.checkpoints import store, workdir
from zoo.checkpoints.state import State, StateSpec
from zoo.config import Run
from zoo.data import tokenizers
from zoo.errors import UserError
from zoo.models import lora, weights
from zoo.pretrained import huggingface
from zoo.runtime import meshes


@dataclasses.dataclass(frozen=True)
class Origin:
    """A trained model's config and tokenizer. For a Hugging Face model, `run` has the defaults."""

    run: Run
    tokenizer: str  # "" if it comes with none
    published: huggingface.Published | None = None


def read(name: str) -> Origin:
    if huggingface.is_published(name):
        published = huggingface.Published(name)
        model = published.config
        run = Run(policy="fp32", model=model, seq_len=min(Run.seq_len, model.max_length))
        return Origin(run, name if tokenizers.exists(name) else "", published)
    path = locate(name)
    run = saved_run(store.read_manifest(path))
    if run.data.tokenizer == tokenizers.BYTES:
        # Any other vocabulary size suggests a run on ready-made ids, with no tokenizer.
        is_text = run.model.vocabulary == 256
        return Origin(run, tokenizers.BYTES if is_text else "")
    copy = path.parent.parent / workdir.TOKENIZER
    return Origin(run, str(copy) if copy.is_dir() else run.data.tokenizer)


def saved_weights(name: str, policy: policies.Policy | None = None) -> weights.Weights:
    """The float32 weights of the model called `name`, with low words and adapters merged in.

    `policy` is the one that they will run under, as for `StateSpec.held_weights`.
    """
    if huggingface.is_published(name):
        return huggingface.Published(name).weights()
    spec, state = load(name, weights_only=True)
    merged = lora.merged(spec.held_weights(state, policy), spec.run.lora)
    # In float32, frozen weights may be many times what the device has room for.
    return {key: np.asarray(weight) if spec.frozen else weight for key, weight in merged}


def trained_weights(name: str) -> weights.Weights:
    """The float32 weights that a run has trained. Its frozen ones needn't be there."""
    path, manifest, spec = _opened(name, None)
    return spec.trained_weights(store.restore(path, manifest, spec.shapes, spec.trained_arrays))


def locate(name: str) -> epath.Path:
    """The checkpoint `name`, or the newest one in the workdir `name`."""
    path = workdir.absolute(name)
    if (path / "manifest").is_dir():
        return path
    for folder in (path / workdir.CHECKPOINTS, path):
        if found := store.steps(folder):
            return folder / str(found[-1])
    raise UserError(f"{name} holds no checkpoint; give a run's workdir, or one of its checkpoints")


def load(
    name: str, mesh: jax.sharding.Mesh | None = None, *, weights_only: bool = False
) -> tuple[StateSpec, State]:
    """Restores a checkpoint, or a workdir's newest, under the policy that wrote it.

    With `weights_only`, it reads just the arrays that `StateSpec.weights` needs.
    """
    path, manifest, spec = _opened(name, mesh)
    only = spec.weight_arrays if weights_only else None
    return spec, store.restore(path, manifest, spec.shapes, only)


def _opened(
    name: str, mesh: jax.sharding.Mesh | None
) -> tuple[epath.Path, store.Manifest, StateSpec]:
    path = locate(name)
    manifest = store.read_manifest(path)
    mesh = mesh or meshes.make_mesh(meshes.MeshConfig(), 1, jax.local_devices()[:1])
    return path, manifest, StateSpec(dataclasses.replace(saved_run(manifest), offload="none"), mesh)


def saved_run(manifest: store.Manifest) -> Run:
    policy = policies.Policy.from_dict(manifest.policy)
    return Run.from_saved({**manifest.config, "policy": policy})
