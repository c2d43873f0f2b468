"""The step and its checkpoints, under every kind of state."""

import contextlib
import errno
import json
import os
import pathlib
import resource

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import policies
from tests.helpers import bits, equations, flat, relative_error
from tests.zoo import runs
from zoo import config
from zoo.checkpoints import checksums, store, workdir
from zoo.checkpoints.writer import Writer
from zoo.commands import main
from zoo.config.run import as_first_released
from zoo.errors import UserError
from zoo.models.weights import by_name, shapes
from zoo.runs import init_from, metrics, setup
from zoo.runs.planning.plan import batch_shapes

DELAYED = policies.get("collage_fp8").replace(fp8=policies.Fp8(scaling="delayed")).to_json()
FORMATS = pathlib.Path(__file__).parents[1] / "checkpoint_formats"


def set_up(text, **changes):
    changes = {"log_edq": False} | changes  # measuring is half of what a step compiles
    return setup.set_up(config.resolve("gpt_collage", runs.overrides(text, **changes)))


def advance(trainer, dataset, state, first, count):
    trainer.state = state
    last = trainer.fit(dataset.train_batches(4, 0, 4 * first), steps=count, measure=lambda _: False)
    return trainer.state, last["loss"]


def save(trainer, state, folder):
    writer = Writer(workdir.absolute(folder), keep=0)
    run = trainer.run
    writer.save(state, step=2, policy=run.policy.to_dict(), config=run.to_dict(), data={})
    writer.close()
    return workdir.absolute(folder) / "2"


def fresh(trainer):
    """A first state from NumPy's weights, which spares compiling the initialisers."""
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal("scale" in name, 0.02, shape).astype("f")
        for name, shape in sorted(shapes(trainer.run.model).items())
    }
    return trainer.start(0, weights)


# Between them they hold a loss scale, pairs, block formats, shared bytes and scaled arrays.
KINDS_OF_STATE = ["mixed_fp16", "collage_plus", "collage_6byte", "collage_5byte", "collage_scalify"]


@pytest.mark.slow
@pytest.mark.parametrize("policy", [*KINDS_OF_STATE, pytest.param(DELAYED, id="delayed")])
def test_every_kind_of_state_learns_and_resumes_bit_for_bit(policy, text, tmp_path):
    # LLaMA has the fewest tensors, and measuring doubles the time to compile.
    measures = policy in ("collage_plus", "collage_6byte")
    trainer, dataset = set_up(text, policy=policy, model__family="llama", log_edq=measures)
    halfway, first_loss = advance(trainer, dataset, fresh(trainer), 0, 2)
    path = save(trainer, halfway, tmp_path)
    unbroken, _ = advance(trainer, dataset, halfway, 2, 2)
    restored = store.restore(path, store.read_manifest(path), trainer.spec.shapes)
    resumed, _ = advance(trainer, dataset, restored, 2, 2)
    assert bits(resumed) == bits(unbroken)
    assert advance(trainer, dataset, resumed, 4, 12)[1] < first_loss - 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "most"), [("collage_light", 8.1), ("collage_plus", 10.1)])
def test_pairs_stay_narrow_on_disk(policy, most, text, tmp_path):
    trainer, _ = set_up(text, policy=policy, model__width=384)
    # Random bits, which can't be compressed.
    rng = np.random.default_rng(0)
    state = {
        name: jax.device_put(
            np.frombuffer(rng.bytes(x.size * x.dtype.itemsize), x.dtype).reshape(x.shape),
            x.sharding,
        )
        for name, x in trainer.spec.shapes.items()
    }
    save(trainer, state, tmp_path)
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert most - 0.1 < size / trainer.memory.parameters <= most


def test_a_checksum_sees_every_bit_and_no_mesh():
    array = np.random.default_rng(0).normal(size=(4, 6)).astype("bfloat16")
    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    placed = {
        str(spec): jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))
        for spec in [(), ("x",), (None, "x")]
    }
    (whole,) = set(checksums.checksums(placed).values())
    flips = (
        np.eye(24, dtype="uint16").reshape(24, 1, 4, 6)
        << np.arange(16, dtype="uint16")[:, None, None]
    )
    damaged = (array.view("uint16") ^ flips).reshape(-1, 4, 6).view("bfloat16")
    others = {"swapped": array[::-1], **{str(i): copy for i, copy in enumerate(damaged)}}
    assert whole not in checksums.checksums(others).values()


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn"])
def test_a_checksum_takes_words_under_a_byte(dtype):
    arrays = {str(last): jax.numpy.array([1, 2, last], dtype) for last in range(5)}
    assert len(set(checksums.checksums(arrays).values())) == 5


@pytest.mark.slow
def test_the_pallas_kernel_gives_the_same_losses(text, tmp_path):
    keys = {"policy": "collage_6byte", "gradient_release": True, "log_edq": False}
    keys.update(mesh__fsdp=2, model__family="llama", model__width=64, model__layers=1)
    losses = {}
    for kernel in ("xla", "pallas"):
        flags = runs.flags(tmp_path / kernel, text, **keys)
        assert main(["train", *flags, f"--update_kernel={kernel}"]) == 0
        *_, last = records = runs.records(tmp_path / kernel)
        losses[kernel] = [record["loss"] for record in records[1:]]
        assert "learning_rate" in last and "edq" not in last
    assert losses["pallas"] == pytest.approx(losses["xla"], abs=2e-3)


@pytest.mark.slow
def test_without_log_edq_the_step_has_no_measurement(text):
    def traced(**keys):
        trainer, _ = set_up(text, **keys)
        step = trainer.program.trace(batch_shapes(trainer.run))
        return len(list(equations(step.jaxpr)))

    assert traced(log_edq=False) < 0.7 * traced(log_edq=True)


@pytest.mark.parametrize(
    "folder", sorted(FORMATS.glob("version*/*/")), ids=lambda p: f"{p.parent.name}-{p.name}"
)
def test_checkpoints_of_every_format_version_open(folder):
    trainer = runs.restored(folder)
    state = trainer.state
    weights = trainer.weights(state)
    assert trainer.run.policy == as_first_released(policies.get(folder.name))
    adam = policies.optax_state(trainer.spec.objects(state)[1])[1][0]
    # The embedding, or under LoRA an adapter and the weight that it is merged into.
    name = "blocks/mlp/down/kernel" if trainer.spec.frozen else "embed/embedding"
    trained = name.replace("kernel", "lora/b")
    moments = [np.ravel(by_name(moment)[trained])[:64] for moment in (adam.mu, adam.nu)]
    saved = json.loads((folder / "moments.json").read_text())
    np.testing.assert_allclose(moments, saved, rtol=1e-6)
    saved = json.loads((folder / f"{name.rpartition('/')[2]}.json").read_text())
    assert relative_error(weights[name].ravel(), saved) <= 1e-7 * bool(trainer.spec.frozen)


def test_a_checkpoint_on_a_disk_that_lacks_files_is_never_swept_away(tmp_path):
    (tmp_path / "7").mkdir()
    Writer(workdir.absolute(tmp_path), keep=3).close()
    assert store.steps(workdir.absolute(tmp_path)) == [7]


def test_a_newer_format_is_refused_by_name(text, tmp_path, monkeypatch):
    trainer, _ = set_up(text)
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", 99)
        path = save(
            trainer, {"step": jax.device_put(0, trainer.spec.shapes["step"].sharding)}, tmp_path
        )
    with pytest.raises(UserError, match=r"format version 99.*upgrade"):
        store.read_manifest(path)


def test_a_save_without_room_names_the_cause_and_spares_the_last_checkpoint(tmp_path):
    folder, fields = workdir.absolute(tmp_path), {"policy": {}, "config": {}, "data": {}}
    state = {"noise": jax.device_put(np.random.default_rng(0).random(2**19, np.float32))}
    writer, limits = Writer(folder, keep=1), resource.getrlimit(resource.RLIMIT_FSIZE)
    writer.save({"noise": state["noise"][:8]}, step=1, **fields)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        writer.save(state, step=2, **fields)
        with pytest.raises(UserError, match=r"step 2 couldn't be saved.*File too large"):
            writer.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert store.steps(folder) == [1]
    shapes = {"noise": jax.ShapeDtypeStruct((8,), np.float32, sharding=state["noise"].sharding)}
    kept = store.restore(folder / "1", store.read_manifest(folder / "1"), shapes)
    assert bits(kept["noise"]) == bits(state["noise"][:8])


def test_a_failed_save_is_named_though_closing_fails_too(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    root = workdir.absolute(tmp_path)
    writer = Writer(root / "checkpoints", keep=1)
    named = pytest.raises(UserError, match=r"step 2 couldn't be saved.*No space left")
    with named, metrics.Log(root, 0), contextlib.closing(writer):
        writer.save({"x": jax.numpy.ones(2)}, step=2, policy={}, config={}, data={})
        writer._saving.result()
        monkeypatch.setattr(writer._saving, "result", full)
        monkeypatch.setattr(ocp.AsyncCheckpointer, "wait_until_finished", full)
        monkeypatch.setattr(os, "fsync", full)
    monkeypatch.undo()
    named = pytest.raises(UserError, match=r"metrics of step 3 .*No space left")
    with named, metrics.Log(root, 0) as log:
        monkeypatch.setattr(os, "fsync", full)
        log.write([{"step": 3}])


@pytest.mark.slow
def test_init_from_carries_low_words_to_another_policy(text, tmp_path):
    trainer, _ = set_up(text)
    state = trainer.start(3)
    save(trainer, state, tmp_path)
    other, _ = set_up(text, policy="fp32", init_from=tmp_path)
    start = other.start(0, init_from.first_weights(other))
    assert bits(other.weights(start)) == bits(trainer.weights(state))
    assert bits(start["model/embed/embedding"]) != bits(state["model/embed/embedding"].astype("f"))


@pytest.mark.slow
def test_microbatches_give_one_batchs_step_and_an_empty_batch_gives_zero(text):
    moments = []
    for microbatches in (1, 2):
        trainer, dataset = set_up(
            text, policy="fp32", microbatches=microbatches, model__dropout=0, model__remat="full"
        )
        batch = next(dataset.train_batches(4, 0, 0))
        batch["weights"][:2, 1:] = 0
        state, metrics, _ = trainer.program(fresh(trainer), batch, False)
        moments.append([metrics["loss"], *(x for name, x in state.items() if "/mu/" in name)])
        state, metrics, _ = trainer.program(
            fresh(trainer), {**batch, "weights": 0 * batch["weights"]}, False
        )
        assert metrics["loss"] == 0 == state["optimizer/skipped"]
        assert not any(np.any(x) for name, x in state.items() if "/mu/" in name)
    assert relative_error(moments[0][1:], moments[1][1:]) < 1e-5
    assert float(moments[0][0]) == pytest.approx(float(moments[1][0]), rel=1e-6)
    assert trainer.memory.by_role["accumulator"] == 4


@pytest.mark.slow
def test_gradient_release_is_the_same_step_on_a_mesh_and_resumes(text, tmp_path):
    keys = {"policy": "collage_plus", "model__family": "llama", "optimizer__clip_norm": 0}
    keys |= {"mesh__data": 1, "mesh__fsdp": 2, "model__remat": "full"}
    plain, dataset = set_up(text, **keys)
    trainer, _ = set_up(text, gradient_release=True, **keys)
    halfway, _ = advance(trainer, dataset, fresh(plain), 0, 2)
    path = save(trainer, halfway, tmp_path)
    restored = store.restore(path, store.read_manifest(path), trainer.spec.shapes)
    end, _ = advance(trainer, dataset, restored, 2, 2)
    assert bits(end) == bits(advance(trainer, dataset, halfway, 2, 2)[0])

    start = flat(plain.weights(fresh(plain)))
    expected = flat(plain.weights(advance(plain, dataset, fresh(plain), 0, 4)[0])) - start
    assert relative_error(flat(plain.weights(end)) - start, expected) < 1e-3
    assert trainer.memory.by_role["gradients"] < 1.3
    kernels = [x for name, x in end.items() if "mlp/up/kernel" in name]
    assert [x.size // x.addressable_shards[0].data.size for x in kernels] == [2] * 5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"microbatches": 2}, "no sum for microbatches=2"),
        ({"policy": "scalify_fp16"}, "scalify_fp16"),
    ],
)
def test_gradient_release_refuses_before_the_run(keys, message, text):
    with pytest.raises((UserError, policies.PolicyError), match=message):
        config.resolve("gpt_collage", runs.overrides(text, gradient_release=True, **keys))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "collage_adamw", "lion", "sgd", "muon"])
def test_only_matrices_decay(name, text):
    trainer, _ = set_up(
        text,
        policy="bf16",
        optimizer__name=name,
        optimizer__learning_rate=1,
        optimizer__warmup_steps=0,
    )

    @jax.jit
    def decayed(state):
        model, optimizer = trainer.spec.objects(state)
        optimizer.update(model, jax.tree.map(lambda weight: 0 * weight, nnx.state(model)))
        return model.blocks.mlp.up.kernel[...], model.blocks.mlp_norm.scale[...]

    state = fresh(trainer)
    kernel, scale = decayed(state)
    assert relative_error(kernel, 0.9 * state["model/blocks/mlp/up/kernel"].astype("f")) < 0.01
    assert bits(scale) == bits(state["model/blocks/mlp_norm/scale"])


@pytest.mark.slow
def test_the_gpt_needs_no_fallback_and_logs_fp8_rates(text, tmp_path):
    strict = policies.get("collage_scalify").replace(strict=True).to_json()
    trainer, dataset = set_up(text, policy=strict, model__remat="full", model__positions="learned")
    batch = next(dataset.train_batches(4, 0, 0))
    report = policies.report(
        trainer.run.task.loss,
        *trainer.spec.objects(fresh(trainer)),
        batch,
        jax.random.key(0),
        has_aux=True,
    )
    assert not report.fallbacks and not report.escaped
    keys = {"policy": "collage_fp8", "optimizer__name": "sgd", "model__dropout": 0}
    assert runs.train(tmp_path, text, log_fp8=True, log_edq=False, **keys) == 0
    rates = runs.records(tmp_path)[-1]["fp8"]
    assert len(rates) == 3 * 2 * 6 and rates["blocks/mlp/up/kernel/1/gradient"]["maximum"] > 0
