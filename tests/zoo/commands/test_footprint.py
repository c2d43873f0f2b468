"""No command holds a float32 stack or a second model, on the device or on the host."""

import contextlib
import gc
import json
import sys
import tracemalloc
import types

import jax
import numpy as np
import pytest
from flax import nnx

import policies
import zoo
from tests.helpers import bits, mostly_slow, relative_error
from tests.zoo import publishing, runs
from zoo import models
from zoo.checkpoints import store, workdir
from zoo.checkpoints.writer import Writer
from zoo.commands import main, options
from zoo.config import Run
from zoo.models import lazy, sharding, weights
from zoo.pretrained import bases, origins
from zoo.runs import init_from
from zoo.runs.trainer import RunTrainer
from zoo.runtime import memory
from zoo.state import flattened

SHAPE = models.ModelConfig(family="llama", layers=12, width=64, heads=2, mlp_width=1024)
SHAPE = SHAPE.completed(256, 64)
STACK = 2 * 12 * 64 * 1024  # the bytes of one of the MLP's stacks, even in bfloat16
MODEL = 2 * sum(map(np.prod, weights.shapes(SHAPE).values()))  # all weights in bfloat16
RUNS = {
    "full": {"policy": "collage_6byte", "offload": "optimizer"},
    "qlora": {"policy": "collage_qlora", "lora": {"rank": 2, "targets": "up"}},
}
LOADERS = ("checkpoints", "commands", "models/lazy", "pretrained", "runs", "state", "training")
SOURCE = tuple(str(runs.ROOT / "zoo" / name) for name in LOADERS)


@contextlib.contextmanager
def watched():
    """Yields a list, with the bytes of all new JAX arrays at each return within `LOADERS`."""
    gc.collect()
    before, sizes = {id(array): array for array in jax.live_arrays()}, [0]

    def on_return(frame, event, _):
        if event == "return":
            new = [x for x in jax.live_arrays() if id(x) not in before and not x.is_deleted()]
            # Several arrays may share a buffer.
            sizes.append(sum({x.unsafe_buffer_pointer(): x.nbytes for x in new}.values()))

    def on_call(frame, *_):
        frame.f_trace_lines = False
        return on_return if frame.f_code.co_filename.startswith(SOURCE) else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield sizes
    finally:
        sys.settrace(previous)


def trainer_of(source, model=SHAPE, **keys):
    run = Run(model=model, seq_len=16, batch_size=1, init_from=str(source)).updated(keys)
    return RunTrainer(run, sharding.one_device())


def size_of(state):
    return sum(array.nbytes for array in state.values())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds a text, and a model that was published in bfloat16."""
    root, rng = tmp_path_factory.mktemp("footprint"), np.random.default_rng(0)
    drawn = {k: rng.normal(k.endswith("scale"), 0.05, s) for k, s in weights.shapes(SHAPE).items()}
    (root / "base").mkdir()
    publishing.write(root / "base", SHAPE, drawn, "bfloat16", {})
    runs.write_text(root / "text.txt")
    return root


@pytest.fixture(scope="module")
def started(root):
    """Starts and saves one of `RUNS`, once. Gives its trainer, and the peak of doing that."""
    done = {}

    def start(name):
        if name not in done:
            trainer = trainer_of(root / "base", **RUNS[name])
            run, base = trainer.run, bases.identify(str(root / "base"))
            writer = Writer(workdir.absolute(root / name), 0, trainer.spec.frozen_arrays)
            with watched() as sizes:
                state = trainer.start(0, init_from.first_weights(trainer))
                state |= {key: x + 1e-3 for key, x in state.items() if key.endswith("lora/b")}
                fields = {"policy": run.policy.to_dict(), "config": run.to_dict()}
                writer.save(state, step=1, data=base.fields if run.freezes else {}, **fields)
                writer.close()
            trainer.state = state
            done[name] = trainer, max(sizes)
        return done[name]

    return start


@pytest.mark.parametrize("name", mostly_slow(RUNS, "full"))
def test_a_run_starts_and_saves_within_its_state(name, started):
    trainer, peak = started(name)
    assert 0 <= peak - size_of(trainer.state) < STACK


@pytest.mark.slow
def test_so_does_one_that_resumes_or_starts_from_a_run_and_a_trainer_exports(root, started):
    trainer, path = started("full")[0], workdir.absolute(root / "full/1")
    other = trainer.with_start(init_from=str(path))
    with watched() as sizes:
        store.restore(path, store.read_manifest(path), trainer.spec.shapes)
        other.start(0, init_from.first_weights(other))
    assert 0 <= max(sizes) - size_of(trainer.state) < STACK
    with watched() as sizes:
        trainer.export(root / "trainers", dtype="bfloat16")
    assert 0 < max(sizes) < STACK


@pytest.mark.parametrize("case", mostly_slow(["full float32", "qlora bfloat16"], "full float32"))
def test_an_export_holds_no_stack(case, root, started, tmp_path):
    name, dtype = case.split()
    started(name)
    with watched() as sizes:
        flags = [f"--model={root / name}", f"--output={tmp_path}", f"--dtype={dtype}"]
        assert main(["export", *flags]) == 0
    assert max(sizes) < STACK
    assert relative_error(*map(runs.saved_weights, map(str, (tmp_path, root / "base")))) < 0.05


def test_the_host_holds_no_float32_stack_either(root, tmp_path):
    def load_and_export():
        model = zoo.from_pretrained(root / "base", "bf16")
        publishing.write(tmp_path, SHAPE, weights.parameters(model), "float32", {})

    load_and_export()  # Compiling takes memory too.
    tracemalloc.start()
    try:
        load_and_export()
        assert tracemalloc.get_traced_memory()[1] < 2 * STACK
    finally:
        tracemalloc.stop()


def test_a_published_model_is_evaluated_as_published_with_float32_arithmetic(root, capsys):
    flags = [f"--config.data.source={root}/text.txt", "--tokenizer=bytes", "--config.seq_len=16"]
    flags += ["--batches=1", "--config.batch_size=1", "--json"]
    with watched() as sizes:
        assert main(["evaluate", f"--model={root}/base", *flags]) == 0
    assert 0 <= max(sizes) - MODEL < STACK
    assert main(["export", f"--model={root}/base", f"--output={root}/wide"]) == 0
    assert main(["evaluate", f"--model={root}/wide", *flags]) == 0
    narrow, _, wide = capsys.readouterr().out.splitlines()
    assert json.loads(narrow)["loss"] == pytest.approx(json.loads(wide)["loss"], rel=1e-6)


@pytest.mark.slow
def test_measuring_a_rounded_export_holds_one_model_as_published(root, tmp_path, capsys):
    flags = [f"--config.data.source={root}/text.txt", "--tokenizer=bytes", "--config.seq_len=16"]
    flags += ["--batches=1", "--config.batch_size=1", "--quantize=int4", f"--output={tmp_path}"]
    with watched() as sizes:
        assert main(["export", f"--model={root}/base", *flags]) == 0
    assert "before rounding" in capsys.readouterr().out and 0 <= max(sizes) - MODEL < STACK


def for_chat(folder, policy=None, tokens=0):
    values, run = types.SimpleNamespace(policy=policy), origins.read(str(folder)).run
    return options.trained_model(str(folder), values, {}, run, as_exported=True, tokens=tokens)


@pytest.mark.slow
def test_a_chat_takes_the_bfloat16_export_where_float32_would_not_fit(
    root, started, tmp_path, monkeypatch, capsys
):
    started("full")
    wide = runs.saved_weights(str(root / "full"))
    assert bits(weights.parameters(for_chat(root / "full"))) == bits(wide)
    assert not capsys.readouterr().err
    monkeypatch.setattr(memory, "bytes_per_device", lambda _: 2 * MODEL)
    with watched() as sizes:
        model = for_chat(root / "full")
    assert max(sizes) - MODEL < STACK and "--dtype=bfloat16" in capsys.readouterr().err
    assert main(["export", f"--model={root}/full", f"--output={tmp_path}", "--dtype=bfloat16"]) == 0
    assert bits(nnx.state(model)) == bits(nnx.state(zoo.from_pretrained(tmp_path, "bf16")))
    assert bits(weights.parameters(for_chat(root / "full", "fp32"))) == bits(wide)


@pytest.mark.slow
def test_a_qlora_run_answers_as_its_export_from_a_base_in_bfloat16(root, started, monkeypatch):
    started("qlora")
    with watched() as sizes:
        apart = for_chat(root / "qlora")
    assert max(sizes) - MODEL < STACK
    call = nnx.jit(lambda model: model(np.arange(8)[None]))
    merged, base = (call(zoo.from_pretrained(root / name)) for name in ("qlora", "base"))
    assert relative_error(call(apart), merged) < 1e-5 < 1e-3 < relative_error(base, merged)
    monkeypatch.setattr(memory, "bytes_per_device", lambda _: 2 * MODEL)
    short, long = (for_chat(root / "qlora", tokens=n).blocks.mlp.up.kernel for n in (16, 10**4))
    assert short.dtype == "bfloat16" and long.format == "nf4"
    assert for_chat(root / "qlora", "fp32").blocks.mlp.up.kernel.dtype == "bfloat16"


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["collage_6byte", "collage_scalify"])
def test_a_start_by_layer_is_what_prepare_makes_of_the_whole_dithered_model(policy, tmp_path):
    shape = models.ModelConfig(family="llama", layers=3, width=32, heads=2).completed(16, 16)
    rng = np.random.default_rng(0)
    drawn = {name: rng.normal(size=size) for name, size in weights.shapes(shape).items()}
    publishing.write(tmp_path, shape, drawn, "bfloat16", {})
    trainer = trainer_of(tmp_path, shape, policy=policy, seed=5)

    @jax.jit
    def whole(given):
        given = policies.dither(given, 5) if trainer.run.is_dithered else given
        return flattened(*trainer.spec.prepare(weights.into_model(shape, given), 5))

    found = trainer.start(5, init_from.first_weights(trainer))
    assert bits(found) == bits(whole(runs.saved_weights(str(tmp_path))))


@pytest.mark.parametrize("shape", [(3, 16, 16), (16, 16)])
@pytest.mark.parametrize("kind", ["device", "pinned_host"])
def test_a_weight_is_written_into_the_buffer_that_was_allocated(shape, kind):
    placed = jax.NamedSharding(sharding.one_device(), jax.P(), memory_kind=kind)
    buffer = lazy.allocate(jax.ShapeDtypeStruct(shape, "float32", sharding=placed))
    address, values = buffer.unsafe_buffer_pointer(), np.random.default_rng(0).random(shape, "f4")
    found = lazy.fill(buffer, lazy.as_lazy(values))
    assert (found.unsafe_buffer_pointer(), found.sharding) == (address, placed)
    assert bits(found) == bits(values)
