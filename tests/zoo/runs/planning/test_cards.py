"""Programs for other GPUs than the H100, which aren't there either."""

import dataclasses
import re
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh

import policies
from benchmarks.compiled.update_traffic import lower_update
from benchmarks.support import hlo
from zoo import config
from zoo.runs.planning import plan
from zoo.runs.planning.topology import Topology
from zoo.runtime import chips, compiler, meshes

pytestmark = pytest.mark.skipif(
    bool(Topology.parse("t4:1").missing_extra), reason="needs the cuda extra"
)
CAPABILITIES = {"t4": "7.5", "rtx3090": "8.6", "rtx4090": "8.9", "l4": "8.9", "rtx5090": "12.0"}
CAPABILITIES |= {"a100": "8.0", "a100-80gb": "8.0", "h200": "9.0", "b200": "10.0"}


def lowered_on(name, function, *shapes, dtype):
    mesh = Mesh(Topology.parse(f"{name}:1").devices(), "x")
    arrays = (jax.ShapeDtypeStruct(x, dtype, sharding=meshes.replicated(mesh)) for x in shapes)
    return jax.jit(function).lower(*arrays), compiler.options(mesh)


@pytest.mark.parametrize("name", CAPABILITIES)
def test_each_card_multiplies_fp8_if_it_has_the_hardware(name):
    (device,) = Topology.parse(f"{name}:1").devices()
    assert device.compute_capability == CAPABILITIES[name]
    assert chips.by_kind(device.device_kind) is chips.CHIPS[name]

    def matmul(a, b):
        return jnp.dot(a, b, preferred_element_type=jnp.float32)

    lowered, options = lowered_on(name, matmul, (64, 64), (64, 64), dtype=jnp.float8_e4m3fn)
    text = lowered.compile(options | {"xla_gpu_enable_triton_gemm": False}).as_text()
    assert ("matmul$f8" in text) == (float(CAPABILITIES[name]) >= 8.9)


def test_the_options_for_an_absent_card_change_no_kernel_and_no_buffer():
    def loss(up, down, x):
        return jax.nn.logsumexp(jax.nn.gelu(x @ up) @ down, -1).sum()

    shapes = (256, 1024), (1024, 256), (512, 256)
    lowered, options = lowered_on("rtx4090", jax.grad(loss, (0, 1)), *shapes, dtype=jnp.bfloat16)

    def summary(program):
        kernels = [(x.instruction.name, x.bytes) for x in hlo.kernels(program.as_text())]
        return kernels, program.memory_analysis().peak_memory_in_bytes

    assert options and summary(lowered.compile(options)) == summary(lowered.compile())


def test_two_t4s_multiply_in_float16_and_overlap_their_collectives():
    keys = {"policy": "bf16", "model.layers": "1", "mesh.fsdp": "2", "log_edq": "false"}
    run = config.resolve("llama_collage", keys | {"optimizer.name": "sgd"})
    run = dataclasses.replace(run, model=run.model.completed(256, run.seq_len))
    text = plan.lower_step(plan.trainer_on(run, Topology.parse("t4:2"))).compile().as_text()
    dtypes = dict(re.findall(r"%(\S+) = \(?(\w+)\[", text))
    matmuls = [x.instruction for x in hlo.kernels(text) if "__cublas" in x.instruction.attributes]
    assert {dtypes[name] for matmul in matmuls for name in matmul.operands[:2]} == {"f16"}
    assert " reduce-scatter-start(" in text  # By default XLA would wait for each one at once.


@pytest.mark.slow
def test_the_updates_kernel_is_lowered_for_ampere():
    """Mosaic goes by the default device. It can compile for only one card in a process."""
    (device,) = Topology.parse("a100:1").devices()
    with jax.default_device(device):
        lowered, _ = lower_update(
            policies.get("collage_6byte"), "a100:1", ((256, 256),), kernel="pallas"
        )
    assert "mosaic_gpu" in lowered.as_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "instruction"),
    [("b200", "tcgen05.mma"), ("rtx5090", "mma.sync"), ("h100", None)],
)
def test_all_three_nvfp4_matmuls_are_native_on_blackwell_alone(name, instruction, tmp_path):
    def both_passes(w, x, gradient):
        layer = policies.get("collage_nvfp4").transform(lambda w, x: x @ w["kernel"])
        result, pull = jax.vjp(layer, {"kernel": w}, x)
        return result, pull(gradient)

    shapes = (1024, 2048), (4096, 1024), (4096, 2048)
    with warnings.catch_warnings(record=True, action="always") as seen:
        lowered, options = lowered_on(name, both_passes, *shapes, dtype=jnp.bfloat16)
    assert any(each.category is policies.EmulationWarning for each in seen) == (not instruction)
    if not instruction:
        return
    lowered.compile(options | {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "llvm|ptx"})
    kernels = "".join(path.read_text() for path in tmp_path.glob("*.ptx")).split(".entry")
    native = [found[1] for x in kernels if (found := re.search(r"(\w+\.\w+)\S+kind::mxf4nvf4", x))]
    assert native == [instruction] * 3
