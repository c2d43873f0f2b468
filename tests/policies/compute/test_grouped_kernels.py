"""The grouped matmul's Pallas kernels: interpreted, chosen for absent chips, and checked."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import policies
from policies.compute.grouped import kernels, loop
from policies.compute.grouped.forms import Form
from policies.tracing import trials
from policies.tracing.target import Target
from tests.excess_precision import with_excess_precision
from tests.helpers import relative_error
from tests.policies.compute.test_grouped import assert_close, both_passes, by_loops, problem

BF16, FLOAT32 = jnp.dtype("bfloat16"), jnp.dtype("float32")
H100 = "NVIDIA H100 80GB HBM3"
needs_mosaic_gpu = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs JAX 0.12")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "height", "dtype"),
    [
        ("tpu", 128, FLOAT32),
        pytest.param("hopper", 64, BF16, marks=needs_mosaic_gpu),
        pytest.param("blackwell", 128, FLOAT32, marks=needs_mosaic_gpu),
    ],
)
def test_an_interpreted_kernel_agrees_with_loops(chip, height, dtype, capfd):
    interpret = True
    if chip != "tpu":  # Memory that nothing has written holds NaN there.
        plgpu = pytest.importorskip("jax.experimental.pallas.mosaic_gpu")
        interpret = plgpu.InterpretGPUParams(detect_races=True)
    sizes = np.array([0, 330, 1, 0, 60], np.int32)
    inputs = problem(sizes, rows=420, k=128, n=192)
    forms = Form.RESULTS, Form.ROWS, Form.KERNELS
    tensors = dict(zip((Form.ROWS, Form.KERNELS, Form.RESULTS), inputs, strict=True))
    found = [
        jax.jit(kernels.Kernel(chip, form, dtype, height, interpret))(
            *(tensors[operand].astype(BF16) for operand in form.operands), sizes
        )
        for form in forms
    ]
    assert_close(found, by_loops(*inputs, sizes), 0.003 if dtype == BF16 else 1e-6)
    assert "RACE" not in capfd.readouterr().out


def test_widening_8_bits_for_a_kernel_keeps_their_rounding_under_excess_precision():
    x = np.linspace(-3, 3, 64, dtype="f")
    widened = with_excess_precision(lambda x: kernels._in_16_bits(x.astype("float8_e4m3fn")))(x)
    assert relative_error(widened, x.astype(jnp.float8_e4m3fn)) == 0


@pytest.mark.parametrize(
    ("kind", "dtype", "rows", "devices", "count"),
    [
        ("TPU v5 lite", BF16, 256, 2, 3),
        pytest.param(H100, BF16, 256, 1, 3, marks=[needs_mosaic_gpu, pytest.mark.slow]),
        (H100, FLOAT32, 256, 1, 0),
        (H100, BF16, 2, 1, 0),
        ("NVIDIA GeForce RTX 4090", BF16, 256, 1, 0),
    ],
)
def test_which_programs_get_kernels(kind, dtype, rows, devices, count):
    platform = "tpu" if "TPU" in kind else "cuda"
    fields = {"device_kind": kind, "num_cores": 1, "platform": platform.replace("cuda", "gpu")}
    chip = AbstractDevice(*(fields[name] for name in AbstractDevice.__match_args__))
    mesh = AbstractMesh((devices,), ("d",), (AxisType.Auto,), abstract_device=chip)
    shapes = [(rows, 128), (4, 128, 256), (rows, 256)]
    whole = jax.NamedSharding(mesh, P())
    inputs = [jax.ShapeDtypeStruct(shape, dtype, sharding=whole) for shape in shapes]
    inputs.append(jax.ShapeDtypeStruct((4,), "int32", sharding=whole))

    def kernels_in(fn):
        with jax.sharding.use_abstract_mesh(mesh):
            text = jax.jit(fn).trace(*inputs).lower(lowering_platforms=(platform,)).as_text()
        return text.count("@tpu_custom_call") + text.count("@mosaic_gpu")

    run = functools.partial(both_passes, policies.grouped_matmul)
    if devices > 1:
        assert kernels_in(run) == 0  # XLA can't split a kernel.
        split = functools.partial(jax.shard_map, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
        assert kernels_in(split(run)) == 0  # megablox would fail under `check_vma`.
        run = split(run, check_vma=False)
    assert kernels_in(run) == count


def is_right(kernel, left, right, sizes):
    return loop.Loop(kernel.form, kernel.dtype, None, is_cpu=True)(left, right, sizes)


def raises(*_):
    raise NotImplementedError("no such instruction")


def writes_past_the_groups(*arguments):
    return is_right(*arguments).at[-1, 0].set(1e-3)


@pytest.mark.parametrize(
    ("run", "fault"),
    [(is_right, None), (raises, "no such instruction"), (writes_past_the_groups, "differ")],
)
def test_a_kernel_is_checked_before_its_first_use(run, fault, monkeypatch):
    """The CPU stands in for a TPU."""
    target = Target("tpu", jax.local_devices()[0], 1, None)
    monkeypatch.setattr(Target, "for_array", lambda *_: target)
    monkeypatch.setattr(kernels.Kernel, "__call__", run)
    monkeypatch.setattr(trials, "_faults", {})
    operands = np.ones((8, 128), BF16), np.ones((2, 128, 128), BF16), np.array([3, 4])
    choose = functools.partial(kernels.choose, "tpu", Form.RESULTS, *operands, BF16)
    if fault is None:
        assert choose().chip == "tpu"
        return
    with pytest.warns(policies.KernelWarning, match=fault):
        assert choose() is None
