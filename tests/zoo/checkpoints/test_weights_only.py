"""Using a trained model reads only its weights and their low words."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import policies
import zoo
from policies.scaling import unscale
from tests.helpers import bits, mostly_slow
from tests.zoo import runs
from zoo.checkpoints import ocdbt, store, workdir
from zoo.checkpoints.writer import Writer
from zoo.commands import main
from zoo.config import Run
from zoo.config.objects import RunSpec
from zoo.models import lazy, lora
from zoo.models.weights import by_name
from zoo.runtime import meshes

FROZEN = runs.ROOT / "tests/zoo/checkpoint_formats"
SAVED = {folder.name: folder for folder in sorted(FROZEN.glob("version*/*/"))}
# By policy and optimizer: where the low words lie, and the bytes read for each parameter.
CASES = {
    "fp32 adamw": (None, 4),
    "collage_plus adamw": ("optimizer/weights/", 4),
    "collage_6byte adamw": ("/mu/", 3),
    "collage_6byte sgd": ("optimizer/weights/", 3),
    "collage_5byte adamw": (None, 2),
    "bf16 collage_adamw": ("/low/", 4),
}


@pytest.fixture
def read(monkeypatch):
    """The names of the arrays that are read from the disk."""
    names, opened = [], ocdbt.for_layers

    def spy(folder, key):
        names.append(key.replace(".", "/"))
        return opened(folder, key)

    monkeypatch.setattr(ocdbt, "for_layers", spy)
    return names


def save_noise(case, folder):
    policy, optimizer = case.split()
    run = Run(policy=policy).updated({"optimizer": {"name": optimizer}})
    model = {"family": "llama", "layers": 1, "width": 32, "vocabulary": 256, "max_length": 128}
    run = run.updated({"model": {**model, "mlp_width": 32}})
    spec, rng = RunSpec(run, meshes.make_mesh(run.mesh, 2)), np.random.default_rng(0)
    state = {
        name: jax.device_put(rng.uniform(1, 100, x.shape).astype(x.dtype), x.sharding)
        for name, x in spec.shapes.items()
    }
    writer = Writer(workdir.absolute(folder), keep=0)
    writer.save(state, step=1, policy=run.policy.to_dict(), config=run.to_dict(), data={})
    writer.close()
    return spec, state


def from_all_arrays(spec, state, run):
    found = jax.jit(lambda state: by_name(policies.full_precision(*spec.objects(state))))(state)
    return lazy.read_all(lora.merged(jax.tree.map(lazy.as_lazy, found), run.lora))


@pytest.mark.parametrize("case", mostly_slow(CASES, "collage_6byte adamw"))
def test_the_weights_are_the_same_bits_from_fewer_arrays(case, read, tmp_path):
    spec, state = save_noise(case, tmp_path)
    assert bits(runs.saved_weights(str(tmp_path))) == bits(from_all_arrays(spec, state, spec.run))
    place, size = CASES[case]
    assert all(name.startswith("model/") or (place and place in name) for name in read)
    assert sum(state[name].nbytes for name in read) == size * spec.memory_of(state).parameters


@pytest.mark.slow
@pytest.mark.parametrize("folder", sorted(FROZEN.glob("version*/*/")), ids=lambda path: path.name)
def test_so_are_those_of_every_format_version(folder, read):
    found = runs.saved_weights(str(folder))
    assert read and not [name for name in read if "/nu/" in name]
    whole = runs.restored(folder)
    assert bits(found) == bits(from_all_arrays(whole.spec, whole.state, whole.run))


@pytest.mark.parametrize("name", mostly_slow(SAVED, "collage_6byte"))
def test_under_its_own_policy_a_model_has_the_weights_that_its_run_computed_with(name):
    trainer = runs.restored(SAVED[name])
    models = zoo.from_pretrained(SAVED[name], trainer.policy), trainer.model
    loaded, trained = (bits(unscale(nnx.state(model))) for model in models)
    assert loaded == trained


def test_what_is_read_is_verified(tmp_path):
    save_noise("collage_plus adamw", tmp_path)
    path = tmp_path / "1/manifest/metadata"
    fields = json.loads(path.read_text())
    del fields["sha256"]
    fields["arrays"]["optimizer/weights/embed/embedding/low"]["checksum"] ^= 1
    path.write_text(json.dumps({**fields, "sha256": store._digest(fields)}))
    with pytest.raises(store.DamagedCheckpointError, match="embedding/low doesn't match"):
        zoo.from_pretrained(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["sample", "--tokens=1"],
        ["evaluate", "--batches=1", f"--config.data.source={__file__}"],
        ["export", "--output=out"],
        ["export", "--output=out", "--dtype=bfloat16"],
    ],
)
def test_no_command_reads_a_moment(command, read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([*command, f"--model={FROZEN}/version1/collage_plus"]) == 0
    others = {name.rpartition("/")[2] for name in read if not name.startswith("model/")}
    # Only a float32 export needs the low words.
    assert read and others == ({"low"} if command == ["export", "--output=out"] else set())
    assert not [name for name in read if name.startswith("optimizer/inner")]
