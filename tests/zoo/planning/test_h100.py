"""Steps for an H100 that isn't there."""

import dataclasses

import pytest

from zoo import config
from zoo.planning import plan
from zoo.planning.topology import Topology
from zoo.training.step import Trainer

H100 = Topology.parse("h100:2")
pytestmark = pytest.mark.skipif(bool(H100.missing_extra), reason="needs the cuda extra")


def trainer(policy):
    keys = {"policy": policy, "model.layers": "1", "mesh.fsdp": "2", "log_edq": "false"}
    run = config.resolve("llama_collage", keys)
    run = dataclasses.replace(run, model=run.model.completed(256, run.seq_len))
    return plan.trainer_on(run, H100)


def test_an_fp8_step_compiles_and_keeps_its_rounding():
    text = plan.lower_step(trainer("collage_fp8")).compile().as_text()
    assert "f8e4m3fn" in text and "f8e5m2" in text
    assert "reduce-precision" in text and "all-gather" in text


def test_the_step_lowers_with_cudnn_in_both_passes():
    """cuDNN compiles nothing without a driver, so `plan` leaves it out."""
    planned = trainer("collage_plus")
    run = planned.run.updated({"model": {"attention": "auto"}})
    text = plan.lower_step(Trainer(run, planned.mesh)).as_text()
    assert "__cudnn$fmhaSoftmax(" in text and "__cudnn$fmhaSoftmaxBackward(" in text
