"""What a trained model's name stands for: a Hugging Face model, a workdir, or a checkpoint."""

import contextlib
import dataclasses
from typing import NamedTuple

import jax

import policies
from zoo.checkpoints import best, locating, parts, store, workdir
from zoo.checkpoints.locating import locate
from zoo.config import Run, objects
from zoo.config.objects import RunSpec
from zoo.data import tokenizers
from zoo.models import ModelConfig, lora, sharding, weights
from zoo.models.lazy import Lazy
from zoo.pretrained import bases, huggingface
from zoo.runtime import hosts, terminal

OWN = ""  # In place of a base model's name, it stands for a run's own copy of the frozen weights.


@dataclasses.dataclass(frozen=True)
class Origin:
    """A trained model's config and tokenizer. For a Hugging Face model, `run` has the defaults."""

    run: Run
    tokenizer: str  # "" if it comes with none
    published: huggingface.Published | None = None

    @property
    def merged(self) -> ModelConfig:
        """The model's config once its adapters are merged, which widens the weights they adapt."""
        model = self.run.model
        if not (self.run.lora.rank and model.published_formats):
            return model
        names = weights.parameters(objects.model_and_optimizer(self.run)[0])
        kept = weights.published_formats(model, lambda name: not lora.is_adapted(name, names))
        return dataclasses.replace(model, published_formats=kept)


class Held(NamedTuple):
    """A trained model's weights, unread and with any adapters apart.

    Attributes:
      high_words: for each weight that a run's own model holds as one array, that array.
    """

    run: Run
    weights: dict[str, Lazy]
    high_words: dict[str, Lazy]
    is_published: bool = False

    def merged(self) -> dict[str, Lazy]:
        return lora.merged(self.weights, self.run.lora)


def read(name: str) -> Origin:
    if huggingface.is_published(name):
        published = huggingface.Published(name)
        model = published.config
        run = Run(policy="fp32", model=model, seq_len=min(Run.seq_len, model.max_length))
        return Origin(run, name if tokenizers.exists(name) else "", published)
    path = locate(name)
    run = saved_run(store.read_manifest(path))
    if run.data.tokenizer == tokenizers.BYTES and not run.data.chat_template:
        # Any other vocabulary size suggests a run on ready-made ids, with no tokenizer.
        is_text = run.model.vocabulary == 256
        return Origin(run, tokenizers.BYTES if is_text else "")
    copy = path.parent.parent / workdir.TOKENIZER
    if not copy.is_dir():
        return Origin(run, run.data.tokenizer)
    # The copy has the run's chat template, so the file that it came from may be gone.
    return Origin(run.updated({"data": {"chat_template": ""}}), str(copy))


def merged_weights(name: str, mesh: jax.sharding.Mesh | None, like: ModelConfig) -> dict[str, Lazy]:
    """The weights of the model called `name`, with adapters merged in, in the stacks of `like`."""
    return weights.regrouped(held_weights(name, mesh).merged(), like)


def held_weights(
    name: str,
    mesh: jax.sharding.Mesh | None = None,
    policy: policies.Policy | None = None,
    base: str | None = None,
) -> Held:
    """The weights of the model called `name`. `policy` is as for `StateSpec.held_weights`.

    A run's frozen ones come from the model `base`, or with `OWN` from the run's own copy. By
    default a run that has quantized them gets them from its base, since that gives a better model.
    """
    if huggingface.is_published(name):
        with hosts.together() if mesh else contextlib.nullcontext():
            origin = read(name)
            assert origin.published
            return Held(origin.run, origin.published.lazy_weights(), {}, is_published=True)
    path = locate(name)
    manifest = store.read_manifest(path)
    run = dataclasses.replace(saved_run(manifest), offload="none")
    spec = RunSpec(run, mesh or sharding.one_device())
    arrays = parts.lazy_arrays(path, manifest, spec.shapes, on_mesh=mesh is not None)
    held = spec.held_weights(arrays, policy)
    high_words = {key: arrays[f"model/{key}"] for key in held if f"model/{key}" in arrays}
    if base is None:
        base = unquantized_base(bases.saved(manifest)) if run.quantized else OWN
    if base != OWN:
        source = merged_weights(base, mesh, run.model)
        held |= {key: source[key] for key in spec.frozen}
        high_words = {key: word for key, word in high_words.items() if key not in spec.frozen}
    return Held(run, held, high_words)


def unquantized_base(base: bases.Base | None) -> str:
    """The model that still has a quantized run's frozen weights; `OWN`, and a warning, if none."""
    found = base.find() if base else None
    hosts.require_same({"whether they can read the base model": bool(found)}, "give it to all")
    if base and not found:
        terminal.warn(
            f"the base model {base.name} is gone or has changed, so the run's quantized copy of it "
            "is used, which makes a worse model; put it back, or give export its place as --base"
        )
    return found or OWN


def choice_note(name: str) -> str:
    """What to tell the user about the model that `name` stands for here; usually nothing."""
    if huggingface.is_published(name):
        return huggingface.Published(name).note
    folder = locating.folder_of(name)
    if folder is None or (step := best.chosen(folder)) is None:
        return ""
    note = f"Taking the best checkpoint, of step {step}: {folder / str(step)}"
    return note if step else f"{note}. Training didn't help, so it is the model as it began"


def saved_run(manifest: store.Manifest) -> Run:
    policy = policies.Policy.from_dict(manifest.policy)
    return Run.from_saved({**manifest.config, "policy": policy})
