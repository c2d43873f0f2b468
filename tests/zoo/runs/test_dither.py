"""Runs that start from weights published in bfloat16: their start, resume, drift and export."""

import dataclasses
import functools
import hashlib
import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import policies
from tests.helpers import bits, flat
from tests.zoo import publishing, runs
from tests.zoo.models.make_reference import FOLDER
from zoo import config
from zoo.commands import main
from zoo.models import lazy, weights
from zoo.pretrained import huggingface, origins
from zoo.runs import init_from
from zoo.runs.setup import set_up
from zoo.runs.trainer import RunTrainer
from zoo.runtime import meshes

BF16 = ml_dtypes.bfloat16
# Four such steps move a weight by about a tenth of its cell.
SMALL = {"optimizer__learning_rate": 1e-5, "model__dropout": 0, "model__layers": 1}
SMALL |= {"model__width": 64, "model__heads": 4, "log_edq": False}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds a text, and a model whose weights all have cells of 2^-12."""
    root, rng = tmp_path_factory.mktemp("dither"), np.random.default_rng(0)
    runs.write_text(root / "text.txt")
    model = huggingface.Published(str(FOLDER / "llama")).config
    shape = {"layers": 1, "width": 64, "mlp_width": 64, "vocabulary": 256, "max_length": 16}
    model = dataclasses.replace(model, **shape)
    values = {
        name: rng.uniform(1.1, 1.9, shape) * rng.choice([-1, 1], shape) / 32
        for name, shape in weights.shapes(model).items()
    }
    (root / "published").mkdir()
    publishing.write(root / "published", model, values, "bfloat16", {})
    return root


def flags(root, folder, **changes):
    return runs.flags(
        folder, root / "text.txt", **SMALL | {"init_from": root / "published"} | changes
    )


@functools.cache
def tuned(root, policy, dither=True):
    folder = root / f"{policy}-{dither}"
    assert main(["train", *flags(root, folder, policy=policy, init_dither=dither)]) == 0
    return folder


def exported(model, output, dtype="bfloat16"):
    assert main(["export", f"--model={model}", f"--output={output}", f"--dtype={dtype}"]) == 0
    return load_file(output / "model.safetensors")


def first_weights(root, **changes):
    given = runs.overrides(root / "text.txt", **SMALL, init_from=root / "published", **changes)
    return lazy.read_all(init_from.first_weights(set_up(config.resolve("gpt_collage", given))[0]))


def forget_the_key(folder):
    """Makes a workdir what a release without `init_dither` wrote."""
    settings = json.loads((folder / "config.json").read_text())
    del settings["init_dither"]
    (folder / "config.json").write_text(json.dumps(settings))
    for path in folder.glob("checkpoints/*/manifest/metadata"):
        fields = json.loads(path.read_text())
        del fields["config"]["init_dither"], fields["sha256"]
        digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
        path.write_text(json.dumps({**fields, "sha256": digest}))


def recorded(folder):
    settings, run = json.loads((folder / "config.json").read_text()), origins.read(str(folder)).run
    assert (settings["init_from"], settings["init_dither"]) == (run.init_from, run.init_dither)
    return run


def test_a_start_is_dithered_from_the_seed_where_it_computes_in_bfloat16(root):
    plain = runs.saved_weights(str(root / "published"))
    found = first_weights(root, policy="mixed_bf16", seed=5, mesh__data=1, mesh__fsdp=2)
    assert bits(found) == bits(policies.dither(plain, 5)) != bits(plain)
    assert bits(first_weights(root, policy="mixed_fp16")) == bits(plain)
    assert bits(first_weights(root, policy="mixed_bf16", init_dither=False)) == bits(plain)

    policy = policies.get("mixed_bf16").replace(overrides={"embed": {"compute_dtype": "float32"}})
    found = first_weights(root, policy=policy.to_json())
    assert [name for name in plain if bits(found[name]) == bits(plain[name])] == ["embed/embedding"]


def test_a_fresh_head_is_not_dithered(root, tmp_path):
    source = huggingface.Published(str(FOLDER / "bert_classifier"))
    publishing.write(tmp_path, source.config, source.weights(), "bfloat16", {})
    run = config.resolve("bert_collage", {}).updated({"init_from": str(tmp_path), "seq_len": 8})
    run = dataclasses.replace(run, model=dataclasses.replace(source.config, labels=()))
    mesh = meshes.make_mesh(run.mesh, run.batch_size)
    found = init_from.first_weights(RunTrainer(run, mesh))
    gains = {name: w.whole() for name, w in found.items() if name.endswith("scale")}
    exact = [name for name, gain in gains.items() if (gain == gain.astype(BF16)).all()]
    assert len(exact) == 1 and exact[0].startswith("head/") and len(gains) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "dither"),
    [
        ("fp32", True),
        ("collage_plus", True),
        ("collage_plus", False),
        ("mixed_bf16", True),
    ],
)
def test_a_small_fine_tune_survives_a_bfloat16_export(root, policy, dither, tmp_path):
    start = flat(load_file(root / "published" / "model.safetensors"))
    exact = flat(exported(tuned(root, "fp32"), tmp_path / "exact", "float32"))
    assert (exact.astype(BF16) == start).all()  # to nearest, nothing would be left
    found = exported(tuned(root, policy, dither), tmp_path / "once")
    learned = exact - start
    assert (flat(found) - start) @ learned / (learned @ learned) == pytest.approx(1, abs=0.1)
    assert bits(exported(tuned(root, policy, dither), tmp_path / "again")) == bits(found)


@pytest.mark.slow
def test_a_fine_tune_of_a_fine_tune_survives_it_too(root, tmp_path):
    """Its start is just off the grid, and is dithered all the same. It takes the same steps."""
    keys = {"policy": "collage_plus", "init_from": tuned(root, "fp32")}
    assert main(["train", *flags(root, tmp_path / "second", **keys)]) == 0
    start = flat(load_file(root / "published" / "model.safetensors"))
    learned = flat(exported(tuned(root, "fp32"), tmp_path / "wide", "float32")) - start
    found = flat(exported(tmp_path / "second", tmp_path / "narrow")) - start
    assert np.vdot(found, learned) / np.vdot(learned, learned) == pytest.approx(2, abs=0.2)


@pytest.mark.slow
def test_a_dithered_export_is_the_high_words_even_at_ties(root, tmp_path):
    exported(folder := tuned(root, "collage_6byte"), tmp_path)
    found, state = runs.saved_weights(str(tmp_path)), runs.final_state(folder)
    assert bits(found) == bits({name: state[f"model/{name}"].astype("f4") for name in found})
    assert (flat(runs.saved_weights(str(folder))).astype(BF16) != flat(found)).any()


@pytest.mark.slow
def test_a_float32_export_keeps_the_offsets(root, tmp_path):
    folder = tuned(root, "collage_plus")
    wide = flat(exported(folder, tmp_path / "wide", "float32"))
    assert np.std(wide - wide.astype(BF16)) == pytest.approx(2**-12 / 12**0.5, rel=0.02)
    narrow = flat(exported(folder, tmp_path / "narrow"))
    assert np.mean(flat(exported(tmp_path / "wide", tmp_path / "later")) == narrow) > 0.99


@pytest.mark.slow
def test_a_resumed_run_records_how_it_began(root, tmp_path, capsys):
    old = shutil.copytree(tuned(root, "collage_plus", False), tmp_path / "old")
    expected = bits(exported(old, tmp_path / "before"))
    forget_the_key(old)
    assert bits(exported(old, tmp_path / "after")) == expected
    assert main(["train", *flags(root, old, policy="collage_plus", steps=5)]) == 0
    assert not recorded(old).init_dither and "it stays False" in capsys.readouterr().out

    new = shutil.copytree(tuned(root, "collage_plus"), tmp_path / "new")
    changes = {"policy": "collage_plus", "steps": 5, "init_dither": False}
    assert main(["train", *flags(root, new, **changes)]) == 0
    assert recorded(new).init_dither and recorded(new).init_from == str(root / "published")


@pytest.mark.slow
def test_drift_discounts_each_seeds_dither_and_knows_a_run_without(root, tmp_path, capsys):
    def drifts(reference, **changes):
        still = {"policy": "collage_plus", "optimizer": {"learning_rate": 0}}
        given = flags(root, tmp_path, variants=json.dumps({"still": still}), **changes)
        given += ["--policies=fp32,mixed_bf16,still", f"--reference={reference}", "--seeds=0,1"]
        assert main(["compare", *given]) == 0
        rows = json.loads((tmp_path / "summary.json").read_text())
        return {row["policy"]: [seed["drift"] for seed in row["seeds"].values()] for row in rows}

    # Left in, the offsets would give a drift of about 3.
    for reference, other in (("fp32", "mixed_bf16"), ("mixed_bf16", "fp32")):
        found = drifts(reference)
        assert max(found[other]) < 0.2 and found["still"] == pytest.approx([1, 1], abs=0.01)
    off = ["compare", *flags(root, tmp_path, init_dither=False), "--policies=mixed_bf16"]
    assert main(off) == 1 and "init_dither=True, not False" in capsys.readouterr().err

    shutil.rmtree(old := tmp_path / "mixed_bf16" / "seed0")
    assert main(off) == 0
    forget_the_key(old)
    found = drifts("fp32")
    assert "seed0 began without dither" in capsys.readouterr().out
    names = (old, tmp_path / "fp32" / "seed0", root / "published")
    ours, theirs, start = (flat(runs.saved_weights(str(name))) for name in names)
    drift = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - start)
    assert found["mixed_bf16"][0] == pytest.approx(drift, rel=1e-4)
