"""A save can be read, wherever it lies, before any other is deleted."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from tests.zoo import runs
from zoo.checkpoints import ocdbt, parts, store, transfers, workdir
from zoo.checkpoints.writer import Writer
from zoo.errors import UserError

FIELDS = {"policy": {}, "config": {}, "data": {}}


def arrays():
    """Every width of element, with chunks that begin inside each axis."""
    rng, mesh = np.random.default_rng(0), jax.make_mesh((2,), ("x",))

    def sharded(dtype, shape, *axes):
        values = rng.uniform(-7, 7, shape).astype(dtype)
        return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*axes)))

    return {
        "scalar": sharded(jnp.int32, ()),
        "a/vector": sharded(jnp.float32, (6,), "x"),
        "a/rows": sharded(jnp.bfloat16, (600, 300), "x"),
        "middle": sharded(jnp.float8_e4m3fn, (3, 4, 5), None, "x"),
        "columns": sharded(jnp.int4, (3, 4), None, "x"),
    }


def restored(path, like):
    shapes = {
        n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for n, x in like.items()
    }
    return store.restore(path, store.read_manifest(path), shapes)


@pytest.mark.parametrize("name", ["plain[1]", "proj [old]/run", "é *?#%20{x}"])
def test_any_folder_holds_checkpoints(name, tmp_path):
    folder, state = workdir.absolute(tmp_path / name), arrays()
    writer = Writer(folder, keep=1, frozen=["middle"])
    for step in (1, 2):
        writer.save(state, step=step, **FIELDS)
    writer.close()
    assert store.steps(folder) == [2] and (folder / "2/state/manifest.ocdbt").exists()
    jax.tree.map(np.testing.assert_array_equal, restored(folder / "2", state), state)


def test_what_a_release_left_unreadable_under_brackets_opens(tmp_path, monkeypatch):
    folder, state = workdir.absolute(tmp_path / "run [1]"), arrays()
    monkeypatch.setattr("zoo.checkpoints.writer._read_back", lambda *_: None)
    writer = Writer(folder, keep=1, frozen=["middle"])
    writer.save(state, step=1, **FIELDS)
    writer.close()
    assert not (folder / "1/state/manifest.ocdbt").exists()
    jax.tree.map(np.testing.assert_array_equal, restored(folder / "1", state), state)


@pytest.mark.parametrize("fault", ["lost", "changed"])
def test_a_save_that_cannot_be_read_back_evicts_nothing(fault, tmp_path, monkeypatch):
    folder, state, real = workdir.absolute(tmp_path), arrays(), ocdbt.chunks

    def faulty(path, key):
        if fault == "lost":
            shutil.rmtree(path / "ocdbt.process_0", ignore_errors=True)
        return ((chunk[..., ::-1] if chunk.ndim else chunk, at) for chunk, at in real(path, key))

    writer = Writer(folder, keep=1)
    writer.save(state, step=1, **FIELDS)
    writer.close()
    monkeypatch.setattr(ocdbt, "chunks", faulty)
    writer = Writer(folder, keep=1)
    writer.save(state, step=2, **FIELDS)
    with pytest.raises(UserError, match=r"step 2 couldn't be saved.*earlier checkpoints are whole"):
        writer.close()
    jax.tree.map(np.testing.assert_array_equal, restored(folder / "1", state), state)


def test_a_state_too_large_to_copy_is_written_in_turn_before_the_save_returns(
    tmp_path, monkeypatch
):
    folder, state, events = workdir.absolute(tmp_path), arrays(), []
    monkeypatch.setattr(transfers.memory, "host_bytes", lambda: 10**6)
    monkeypatch.setattr(transfers, "_BATCH_GB", 1e-7)
    for name, change in (("on_transfer_end", 1), ("on_write_end", -1)):
        monkeypatch.setattr(transfers._InTurn, name, lambda *_, x=change: events.append(x))
    writer = Writer(folder, keep=1, frozen=["middle"], copies=transfers.can_copy(state))
    writer.save(state, step=1, **FIELDS)
    jax.tree.map(lambda array: array.delete(), state)  # as the next step does
    writer.close()
    assert len(events) == 2 * len(state) and np.cumsum(events).max() < len(state) - 1
    jax.tree.map(np.testing.assert_array_equal, restored(folder / "1", arrays()), arrays())


def test_a_stack_is_stored_and_read_by_layer_and_its_last_layer_shows_any_damage(tmp_path):
    folder, stack = workdir.absolute(tmp_path), arrays()["middle"]
    writer = Writer(folder, keep=1)
    writer.save({"stack": stack}, step=1, **FIELDS)
    writer.close()
    assert {len(chunk) for chunk, _ in ocdbt.chunks(folder / "1/state", "stack")} == {1}
    manifest = store.read_manifest(folder / "1")
    unread = parts.lazy_arrays(folder / "1", manifest, {"stack": stack}, on_mesh=True)["stack"]
    np.testing.assert_array_equal(unread.whole(), stack.astype("f4"))
    manifest.arrays["stack"]["checksum"] ^= 1
    with pytest.raises(store.DamagedCheckpointError, match="stack doesn't match"):
        unread.whole()


@pytest.mark.parametrize("name", ["a\\b", "a**b", "a.__lock"])
def test_a_path_that_orbax_cannot_use_is_refused_at_the_start(name, tmp_path, capsys):
    assert runs.train(tmp_path / name, "stdlib") == 1
    assert "checkpoints can't be saved in" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_run_under_brackets_resumes(tmp_path, capsys):
    folder, text = tmp_path / "proj [old]" / "plain[1]", runs.write_text(tmp_path / "a.txt")
    for steps in (2, 4):
        assert runs.train(folder, text, **runs.CHEAPEST, steps=steps, checkpoint__keep=1) == 0
    assert "Resuming from step 2" in capsys.readouterr().out
    assert runs.final_state(folder)["step"] == 4
