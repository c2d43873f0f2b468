"""Steps for an H100 that isn't there."""

import dataclasses
import functools

import pytest

from benchmarks.compiled import step_traffic
from benchmarks.support import flags, hlo
from zoo import config
from zoo.runs.planning import plan
from zoo.runs.planning.topology import Topology
from zoo.runs.trainer import RunTrainer

H100 = Topology.parse("h100:2")
pytestmark = pytest.mark.skipif(bool(H100.missing_extra), reason="needs the cuda extra")


def trainer(policy):
    keys = {"policy": policy, "model.layers": "1", "mesh.fsdp": "2", "log_edq": "false"}
    keys["optimizer.name"] = "sgd"  # These tests look at the two passes, and Adam compiles slowly.
    run = config.resolve("llama_collage", keys)
    run = dataclasses.replace(run, model=run.model.completed(256, run.seq_len))
    return plan.trainer_on(run, H100)


@functools.cache
def compiled(policy):
    return plan.lower_step(trainer(policy)).compile().as_text()


def test_an_fp8_step_compiles_and_keeps_its_rounding():
    text = compiled("collage_fp8")
    assert "f8e4m3fn" in text and "f8e5m2" in text
    assert "reduce-precision" in text and "all-gather" in text


@pytest.mark.slow
def test_fsdp_gathers_the_layers_weights_in_8_bits():
    wide, fp8, int8 = (
        step_traffic.gathered(hlo.kernels(compiled(policy)))
        for policy in ("collage_plus", "collage_fp8", "collage_int8")
    )
    assert int8["bf16"] < 0.1 * wide["bf16"] and fp8["bf16"] < 0.25 * wide["bf16"]  # fp8's head
    assert 2 * fp8["f8e4m3fn"] == wide["bf16"] - fp8["bf16"]
    assert 2 * int8["s8"] == wide["bf16"] - int8["bf16"]


@pytest.mark.slow
def test_a_step_in_fp8_by_tensor_moves_about_as_many_bytes_as_mixed_precision():
    """The ratio is 1.015, and 1.029 without `keep_rows`. A smaller model compiles as slowly."""
    fp8, mixed = (
        step_traffic.moved(step_traffic.step_kernels(policy, {"log_edq": False}))
        for policy in (flags.policy_for("current").to_json(), "mixed_bf16")
    )
    assert fp8 < 1.02 * mixed


def test_the_step_lowers_with_cudnn_in_both_passes():
    """cuDNN compiles nothing without a driver, so `plan` leaves it out."""
    planned = trainer("collage_plus")
    run = planned.run.updated({"model": {"attention": "auto"}})
    text = plan.lower_step(RunTrainer(run, planned.mesh)).as_text()
    assert "__cudnn$fmhaSoftmax(" in text and "__cudnn$fmhaSoftmaxBackward(" in text


@pytest.mark.slow
def test_offload_moves_the_state_and_the_saved_inputs_off_the_device():
    keys = {"policy": "mixed_bf16", "model.layers": "16", "model.remat": "full", "mesh.fsdp": "2"}
    run = config.resolve("llama_collage", keys | {"microbatches": "2", "log_edq": "false"})
    run = dataclasses.replace(run, model=run.model.completed(256, run.seq_len))
    plain, offloaded = (
        plan.make_plan(dataclasses.replace(run, offload=offload), H100, find_microbatch=False)
        for offload in ("none", "both")
    )
    state = 8 * plain.parameters // 2  # two float32 moments, on two devices
    saved = 16 * run.batch_size // 4 * run.seq_len * run.model.width * 2
    assert plain.host_bytes_per_device == plain.transfer_bytes_per_step == 0
    assert offloaded.host_bytes_per_device == pytest.approx(state + saved, rel=0.01)
    assert offloaded.transfer_bytes_per_step == pytest.approx(2 * state + 4 * saved, rel=0.01)
    assert plain.peak_bytes_per_device - offloaded.peak_bytes_per_device > 0.8 * state
