"""How a run holds and updates weights that have an axis of experts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from policies.extend import host, is_frozen
from tests.helpers import bits, equations, relative_error
from zoo import config
from zoo.checkpoints import checksums
from zoo.config import objects
from zoo.models import weights
from zoo.runs import first_state
from zoo.runs.planning import candidates, plan
from zoo.runs.planning.topology import Topology
from zoo.runs.trainer import RunTrainer
from zoo.runtime import meshes

KEYS = {"model.layers": 2, "model.width": 32, "model.heads": 2, "model.mlp_width": 32}
KEYS |= {"model.experts": 4, "model.expert_width": 0, "seq_len": 8, "batch_size": 2, "mesh.data": 1}
EXPERTS = "blocks/mlp/experts/up"


def run_of(name="moe_collage", keys=KEYS, **changes):
    given = keys | {key.replace("__", "."): value for key, value in changes.items()}
    run = config.resolve(name, {key: str(value) for key, value in given.items()})
    return dataclasses.replace(run, model=run.model.completed(256, run.seq_len))


def trainer_of(run):
    return RunTrainer(run, meshes.make_mesh(run.mesh, run.batch_size, jax.devices()[:1]))


@pytest.mark.parametrize(
    "model",
    [{"family": "gpt_oss", "window": 4}, {"family": "qwen3_5_moe", "shared_expert_width": 8}],
    ids=lambda model: model["family"],
)
def test_only_dense_layers_and_experts_matrices_are_quantized(model):
    keys = KEYS | {f"model.{key}": value for key, value in model.items()}
    run = run_of(keys=keys, policy="collage_qlora", lora__rank=2)
    frozen = trainer_of(run).spec.frozen
    kernels = {name for name in frozen if name.startswith("blocks/") and name.endswith("/kernel")}
    routers = {name for name in frozen if "/router/" in name}
    spared = routers | {name for name in frozen if "/gates/" in name}  # linear attention's own
    assert {name for name, weight in frozen.items() if is_frozen(weight)} == kernels - spared
    assert {frozen[name].dtype.name for name in routers} == {"float32"}


def test_muon_takes_each_experts_matrix_and_no_bias_decays():
    keys = {"name": "muon", "learning_rate": 1, "warmup_steps": 0, "weight_decay": 100}
    run = run_of(model__family="gpt_oss", model__layer_pattern="G").updated({"optimizer": keys})
    model, tx = objects.model_and_optimizer(run)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), nnx.state(model))
    # Only one expert of one layer has a gradient.
    grads = jax.tree.map(np.zeros_like, params)
    weights.by_name(grads)[f"{EXPERTS}/kernel"][1, 2] = rng.normal(size=(32, 32))

    @jax.jit
    def update(grads, params):
        found = weights.by_name(tx.update(grads, tx.init(params), params)[0])
        return found[f"{EXPERTS}/kernel"], found[f"{EXPERTS}/bias"]

    kernel, bias = update(grads, params)
    moved = np.array(kernel + 100 * weights.by_name(params)[f"{EXPERTS}/kernel"])
    assert 0.7 < np.median(np.linalg.svdvals(moved[1, 2])) / (0.2 * 32**0.5) < 1.3
    moved[1, 2] = 0
    assert np.abs(moved).max() < 1e-3 and not bias.any()


@pytest.mark.slow
def test_a_stack_that_is_drawn_by_layer_has_the_same_values(monkeypatch):
    run = run_of(policy="collage_qlora", lora__rank=2)
    expected = trainer_of(run).start(3)
    monkeypatch.setattr(first_state, "_LARGE", 2 * 4 * 32 * 32 - 1)
    trainer = trainer_of(run)
    assert len(trainer.first_state.made_by_layer) == 3
    assert bits(trainer.start(3)) == bits(expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::policies.OffloadWarning")
def test_release_and_offload_give_the_experts_the_plain_step():
    def moved(**keys):
        sgd = {"optimizer__name": "sgd", "optimizer__clip_norm": 0, "optimizer__warmup_steps": 0}
        trainer = trainer_of(run_of(policy="fp32", log_edq=False, **sgd, **keys))
        rng, shapes = np.random.default_rng(0), weights.shapes(trainer.run.model)
        first = {name: rng.normal(0, 0.3, shape).astype("f") for name, shape in shapes.items()}
        ids = rng.integers(0, 256, (2, 8), np.int32)
        batch = {"inputs": ids, "targets": ids[:, ::-1], "weights": np.ones((2, 8), "f")}
        state = trainer.program(trainer.start(0, first), batch, False)[0]
        name = f"{EXPERTS}/kernel"
        return trainer, state[f"model/{name}"] - first[name]

    trainer, found = moved(gradient_release=True, offload="both")
    assert relative_error(found, moved()[1]) < 1e-3
    (momentum,) = (x for key, x in trainer.spec.shapes.items() if f"trace/{EXPERTS}" in key)
    assert momentum.sharding.memory_kind == host.KIND


def test_fsdp_gathers_frozen_experts_as_codes_in_their_own_layout():
    """As in gpt-oss, the two devices can't share the width's blocks evenly."""
    run = run_of(policy="collage_qlora", lora__rank=2, model__width=192, mesh__fsdp=2)
    trainer = RunTrainer(run, meshes.make_mesh(run.mesh, run.batch_size))
    found = list(equations(trainer.program.trace(plan.batch_shapes(run)).jaxpr))
    pinned = [eqn.invars[0].aval for eqn in found if eqn.primitive.name == "layout_constraint"]
    assert (4, 96, 32) in {aval.shape for aval in pinned if aval.dtype == jnp.uint8}
    assert (4, 192, 32) not in {var.aval.shape for eqn in found for var in eqn.outvars}


def test_fit_counts_a_whole_layer_of_experts_and_only_the_active_ones_results(monkeypatch):
    monkeypatch.setattr(Topology, "missing_extra", "cuda")
    run = run_of("qwen3_30b_a3b", {"batch_size": 2, "mesh.expert": 2}, model__vocabulary=256)
    found = candidates.ranked(plan.trainer_on(run, Topology.parse("h100:2")))
    sizes = {(c.run.model.remat, c.run.offload): c for c in found if c.run.gradient_release}
    kept = 2048 + (32 + 2 * 4) * 128 + 2 * 8 * 768
    assert sizes["none", "activations"].host_bytes == 48 * 2048 * 2 * kept
    stays = sizes["full", "none"].device_bytes - sizes["full", "optimizer"].host_bytes
    assert sizes["full", "optimizer"].device_bytes - stays > 64 * 2048 * 768 * 8


def test_a_layers_checksum_is_right_past_the_range_of_32_bits():
    layer, part = 2**28 + 5, np.arange(24, dtype=np.uint8).reshape(1, 2, 3, 4)
    expected = checksums.checksum_of_chunks([(part, (layer, 0, 0, 0))], (2**29, 2, 3, 4))
    assert int(checksums.checksum_of_part(jnp.asarray(part), layer)) == expected
