"""Meshes, what lies on each device, and what crosses the network."""

import dataclasses
import importlib.util
import math
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests.zoo.runs import ROOT
from zoo import config
from zoo.errors import UserError
from zoo.runs.planning import plan
from zoo.runs.planning.topology import Topology
from zoo.runs.trainer import RunTrainer
from zoo.runtime import meshes

needs_libtpu = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="needs the tpu extra"
)
COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(.*"
)


def completed(name, **changes):
    run = config.resolve(name, {k.replace("__", "."): str(v) for k, v in changes.items()})
    return dataclasses.replace(run, model=run.model.completed(256, run.seq_len))


def on_devices(run, count):
    return RunTrainer(run, meshes.abstract_mesh(run.mesh, run.batch_size, count))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mesh__tensor": 3}, "data=-1 x fsdp=1 x tensor=3 doesn't fit 8 devices"),
        ({"batch_size": 12}, "microbatch of 12 can't be split over 8 devices"),
        ({"mesh__tensor": 8}, "heads=4 must be a multiple of mesh.tensor=8"),
        ({"mesh__tensor": 2, "model__vocabulary": 257}, "tensor=2 .* vocabulary .* 257 long"),
        ({"mesh__fsdp": 8, "model__width": 36, "model__heads": 2}, "fsdp=8 .* embed .* 36 long"),
    ],
)
def test_a_mesh_that_doesnt_fit_is_refused_with_the_numbers(changes, message):
    with pytest.raises(UserError, match=message):
        on_devices(completed("gpt_collage", **changes), 8)


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "devices"), [("collage_plus", 256), ("collage_8bit", 64)])
def test_state_falls_in_proportion_to_the_devices(policy, devices):
    arrays = on_devices(completed("gpt_1b3", policy=policy), devices).spec.shapes.values()
    whole = sum(x.size * x.dtype.itemsize for x in arrays)
    each = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)
    assert each * devices == pytest.approx(whole, rel=0.01)


@pytest.mark.slow
def test_plan_counts_the_bytes_that_a_device_really_holds(monkeypatch):
    """With one block for two devices, each holds all the scales of most tensors."""
    monkeypatch.setattr(Topology, "missing_extra", "cuda")
    shape = {"model__layers": 1, "model__width": 32, "model__heads": 2, "seq_len": 8}
    run = completed("llama_collage", policy="collage_8bit", mesh__data=1, mesh__fsdp=2, **shape)
    planned = plan.make_plan(run, Topology.parse("h100:2")).bytes_per_device_by_role
    state = RunTrainer(run, meshes.make_mesh(run.mesh, run.batch_size)).start(0)

    def held(part):
        shards = [x.addressable_data(1) for name, x in state.items() if part in name and x.ndim]
        return sum(shard.on_device_size_in_bytes() for shard in shards)

    assert any(x.is_fully_replicated and x.ndim == 3 for x in state.values())
    assert planned["weights"] == planned.pop("gradients") == held("model/")
    assert planned["second_moment"] == held("/nu/") and sum(planned.values()) == held("")


@needs_libtpu
def test_only_the_batch_is_split_between_slices():
    devices = Topology.parse("v5e:2x2", slices=2).devices()

    def slices_along(axis, **sizes):
        mesh = meshes.make_mesh(meshes.MeshConfig(**sizes), 8, devices)
        line = mesh.devices[tuple(slice(None) if name == axis else 0 for name in mesh.axis_names)]
        return [device.slice_index for device in line]

    assert slices_along("data", fsdp=2, tensor=2) == [0, 1]
    assert slices_along("fsdp", fsdp=2, tensor=2) == slices_along("tensor", tensor=2) == [0, 0]
    assert slices_along("fsdp", fsdp=4, tensor=2) == [0, 0, 1, 1]
    with pytest.raises(UserError, match=r"2 slices, so that .* mesh\.tensor=8 stays"):
        slices_along("tensor", tensor=8)
    with pytest.raises(UserError, match=r"takes \[4, 2\] devices"):
        meshes.make_mesh(meshes.MeshConfig(), 6, devices[:6])


@needs_libtpu
@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_bf16", "collage_8bit"])
def test_a_tpus_step_fuses_attention_and_sends_only_narrow_weights(policy):
    shape = {"model__layers": 1, "model__heads": 2, "model__kv_heads": 1, "model__mlp_width": 256}
    mesh = {"mesh__data": 1, "mesh__fsdp": 2, "mesh__tensor": 2}
    run = completed(
        "llama_collage", policy=policy, seq_len=384, optimizer__name="sgd", **shape, **mesh
    )
    text = plan.lower_step(plan.trainer_on(run, Topology.parse("v5e:2x2"))).compile().as_text()
    assert "splash_mha_fwd" in text and "splash_mha_dkv" in text and "384,384]" not in text

    gathered = set()
    for found in COLLECTIVE.finditer(text):
        for dtype, sides in re.findall(r"(\w+)\[([\d,]+)\]", found[1]):
            if math.prod(map(int, sides.split(","))) >= 32 * 64:  # a shard of the smallest matrix
                # The two passes never see a low word or a moment.
                assert re.search(r"jvp\(|state\[..model/", found[0]) or "op_name" not in found[0]
                assert dtype not in ("s8", "u8")
                if found[2] == "all-gather" and dtype != "s32":
                    gathered.add(dtype)
    assert gathered == {"bf16"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chips", "release", "call"),
    [
        ("v5e:2x2", False, "tpu_custom_call"),
        ("v5p:2x2x1", True, "tpu_custom_call"),
        ("h100:4", False, "mosaic_gpu"),
    ],
)
def test_a_step_compiles_with_the_update_kernel(chips, release, call):
    topology = Topology.parse(chips)
    if topology.missing_extra:
        pytest.skip(f"needs the {topology.missing_extra} extra")
    keys = {"model__layers": 1, "model__width": 256, "model__attention": "plain", "seq_len": 8}
    keys.update(mesh__fsdp=2, gradient_release=release, log_edq=False)
    run = completed("llama_collage", policy="collage_6byte", model__mlp_width=256, **keys)
    text = plan.lower_step(plan.trainer_on(run, topology, "pallas")).compile().as_text()
    assert text.count(f'custom_call_target="{call}') >= 7  # a layer's matrices


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--meshes=2x2x2", "--meshes=1x2x2x2 --experts --keys batch_size=8 log_edq=false"]
)
def test_a_mesh_of_eight_devices_trains_like_one(flags):
    command = [sys.executable, "-m", "benchmarks", "sharded_agreement", "fp32", *flags.split()]
    *_, gradient, losses = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert float(gradient) < 1e-5 and float(losses) < 1e-4


@pytest.mark.slow
def test_without_excess_precision_fp8_gives_two_devices_the_loss_of_one():
    shape = {"model__layers": 1, "model__width": 32, "seq_len": 16, "batch_size": 4}
    run, rng = completed("gpt_collage", policy="collage_fp8", **shape), np.random.default_rng(0)
    trainers = [RunTrainer(run, meshes.make_mesh(run.mesh, 4, jax.devices()[:n])) for n in (1, 2)]
    shapes = trainers[0].spec.shapes
    state = {n: rng.normal(0, 0.3, x.shape).astype(x.dtype) for n, x in shapes.items()}
    batch = {
        name: rng.integers(1, 256, x.shape).astype(x.dtype)
        for name, x in plan.batch_shapes(run).items()
    }
    strict = {"xla_allow_excess_precision": False}
    programs = (t.evaluator._measure.lower(state, {}, batch).compile(strict) for t in trainers)
    one, two = (program(state, {}, batch)[0]["loss"] for program in programs)
    assert float(one) == pytest.approx(float(two), rel=1e-6)
