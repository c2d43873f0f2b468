"""The Pallas kernels and the CPU's arrangement, against the XLA path."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import policies
from policies import scaling, storage
from policies.optimizers.gradients import Gradients
from policies.optimizers.kernels import cpu, pallas, tpu, xla
from policies.storage import block
from policies.storage.two_pass import find_scales
from policies.tracing import sharing, trials
from policies.tracing.target import Target
from tests.excess_precision import COMPILERS
from tests.helpers import bits, equations, flat, mostly_slow

BLOCK_PRESETS = ["collage_8bit", "collage_6byte", "collage_5byte"]
SHAPES = {"matrix": (256, 256), "stack": (2, 64, 128), "bias": (40,)}
ADAMW = optax.chain(
    optax.clip_by_global_norm(1),
    optax.adamw(
        optax.linear_schedule(1e-3, 1e-4, 10),
        weight_decay=0.1,
        mask=lambda params: {name: name != "stack" for name in params},
    ),
)


def normal(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.normal(size=shape), "float32") for name, shape in shapes.items()}


def train(name, kernel, tx=ADAMW, place=lambda tree: tree, compile=jax.jit, shapes=SHAPES):
    """The states after 0 to 4 steps. The third step's gradient has a NaN."""
    policy, weights = policies.get(name), place(normal(0, shapes))
    tx = policy.wrap(tx, kernel=kernel)
    states = [(policy.cast(weights), tx.init(weights))]
    update = compile(lambda grads, params, state: policy.update(tx, grads, state, params))
    for step in range(1, 5):
        grads = normal(step, shapes)
        if step == 3:
            grads["bias"] = grads["bias"].at[1].set(jnp.nan)
        grads = scaling.as_scaled(grads, "float16") if policy.propagates else policy.cast(grads)
        states.append(update(Gradients(place(grads)), *states[-1]))
    return states


def assert_same_training(ours, theirs):
    kept = [(params, state.weights, state.inner) for params, state in ours]
    assert bits(kept[1]) != bits(kept[2]) == bits(kept[3]) and ours[-1][1].skipped == 1
    start, found, expected = (policies.full_precision(*s) for s in (ours[0], ours[-1], theirs[-1]))
    # A fused multiplication may round the last bit of a few elements the other way.
    assert np.mean(flat(found) != flat(expected)) < 0.01
    distance = np.linalg.norm(flat(expected) - flat(start))
    assert np.linalg.norm(flat(found) - flat(expected)) < 0.02 * distance


def kernels_in(fn, *args):
    return sum(eqn.primitive.name == "pallas_call" for eqn in equations(jax.make_jaxpr(fn)(*args)))


def updates(name, tx, kernel, params):
    policy = policies.get(name)
    tx = policy.wrap(tx, kernel=kernel)

    def loss(params):
        return sum(leaf.sum() for leaf in jax.tree.leaves(params))

    report = policies.report(loss, policy.cast(params), tx.init(params), tx=tx)
    assert all(update.reason in str(report) for update in report.updates)
    return {update.path: update for update in report.updates}


@pytest.mark.parametrize("name", mostly_slow(BLOCK_PRESETS, "collage_6byte"))
def test_the_kernel_takes_the_xla_paths_steps(name):
    assert_same_training(train(name, "pallas"), train(name, "xla"))
    policy = policies.get(name)
    params, state = train(name, "xla")[0]
    for kernel, count in (("pallas", 2), ("xla", 0), ("auto", 0)):
        update = functools.partial(policy.update, policy.wrap(ADAMW, kernel=kernel))
        assert kernels_in(update, params, state, params) == count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "optimizer"), [("collage_6byte", "lion"), ("collage_5byte", "nadamw")]
)
def test_the_kernel_serves_any_elementwise_optimizer(name, optimizer):
    tx = getattr(optax, optimizer)(1e-3)
    assert updates(name, tx, "pallas", normal(0))["matrix"].kernel == "pallas"
    assert_same_training(train(name, "pallas", tx), train(name, "xla", tx))


def use_kernel(kernel, monkeypatch):
    monkeypatch.setattr(pallas, "_update", kernel)
    # JAX would otherwise reuse its trace of another kernel.
    monkeypatch.setattr(pallas, "_finished", pallas._finished.__wrapped__)


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCK_PRESETS[1:])
def test_the_gpus_kernel_takes_them_too(name, monkeypatch):
    plgpu = pytest.importorskip("jax.experimental.pallas.mosaic_gpu")
    if not hasattr(plgpu, "InterpretGPUParams") or jax.__version_info__ < (0, 12):
        pytest.skip("this JAX can't interpret Mosaic GPU")
    gpu, calls = importlib.import_module("policies.optimizers.kernels.gpu"), []

    def on_gpu(whole, layer, skip, target):
        calls.append(whole.shape)
        return gpu.update(whole, layer, skip, plgpu.InterpretGPUParams())

    use_kernel(on_gpu, monkeypatch)
    shapes = {"stack": (2, 32, 128), "bias": (4,)}
    assert_same_training(train(name, "pallas", shapes=shapes), train(name, "xla", shapes=shapes))
    assert set(calls) == {shapes["stack"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "axes"), [("collage_6byte", ("x", None)), ("collage_5byte", (None, "x"))]
)
def test_on_a_mesh_each_device_updates_its_shard(name, axes):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))

    def place(tree):
        specs = {"matrix": axes, "stack": (None, *axes), "bias": ()}
        return {
            k: jax.device_put(x, NamedSharding(mesh, PartitionSpec(*specs[k])))
            for k, x in tree.items()
        }

    split = train(name, "pallas", place=place)
    assert_same_training(split, train(name, "xla"))
    assert split[-1][0]["matrix"].sharding.shard_shape((256, 256)) in ((128, 256), (256, 128))
    assert updates(name, ADAMW, "pallas", place(normal(0)))["stack"].kernel == "pallas"


@pytest.mark.slow
def test_the_kernel_runs_under_gradient_release():
    name = "collage_6byte"

    class Stack(nnx.Module):
        def __init__(self):
            self.layers = nnx.Param(normal(0, {"w": (3, 64, 64)})["w"] / 8)

        def __call__(self, x):
            return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, self.layers[...])[0]

    policy, x = policies.get(name), normal(1, {"x": (8, 64)})["x"]
    step = policy.release(lambda model, x: jnp.mean(model(x) ** 2))

    def after(kernel, steps):
        model, optimizer = policy.prepare(Stack(), optax.adamw(1e-3), kernel=kernel)
        graph, state = nnx.split((model, optimizer))
        count = kernels_in(lambda state: step(*nnx.merge(graph, state, copy=True), x), state)
        assert count == (kernel == "pallas")
        for _ in range(steps):
            nnx.jit(step)(model, optimizer, x)
        return flat(policies.full_precision(model, optimizer))

    start, ours, theirs = after("xla", 0), after("pallas", 3), after("xla", 3)
    assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs - start)


@pytest.mark.parametrize(
    ("name", "tx", "kernel", "path", "reason"),
    [
        ("collage_6byte", optax.adamw(1), "pallas", "matrix", ""),
        ("collage_6byte", optax.adamw(1), "pallas", "bias", "matrix"),
        ("collage_6byte", optax.lamb(1), "pallas", "bias", "matrix"),
        ("collage_6byte", optax.adamw(1), "xla", "matrix", "asked for"),
        ("collage_6byte", optax.adamw(1), "auto", "matrix", "no kernel"),
        ("collage_plus", optax.adamw(1), "pallas", "matrix", "block formats"),
        ("stochastic", optax.adamw(1), "pallas", "matrix", "block formats"),
        ("collage_5byte", optax.adamw(1), "pallas", "matrix", ""),
        ("collage_8bit", optax.contrib.muon(1), "pallas", "matrix", "elementwise"),
    ],
)
def test_the_report_says_which_kernel_and_why(name, tx, kernel, path, reason):
    update = updates(name, tx, kernel, normal(0))[path]
    assert update.kernel == ("xla" if reason else "pallas") and reason in update.reason


def test_parameters_share_a_trace_only_if_their_updates_are_equal(monkeypatch):
    monkeypatch.setattr(sharing, "_MANY_CALLS", 3)
    rates = {"a": 0.5, "b": 0.5, "c": 0.25}
    tx = optax.partition(
        {name: optax.sgd(rate) for name, rate in rates.items()}, {n: n for n in rates}
    )
    tx, ones = policies.get("collage_plus").wrap(tx), dict.fromkeys(rates, jnp.ones(3, "bfloat16"))
    traced = jax.jit(tx.apply).trace(ones, state := tx.init(ones), ones)
    a, b, c = (e.params["jaxpr"] for e in traced.jaxpr.eqns if e.params.get("name") == "_finished")
    assert a is b is not c
    params, _ = traced.lower().compile()(ones, state, ones)
    assert {name: 1 - float(weight[0]) for name, weight in params.items()} == rates


def test_an_unknown_kernel_is_refused():
    with pytest.raises(policies.PolicyError, match="kernel 'triton'"):
        policies.get("collage_6byte").wrap(ADAMW, kernel="triton")


def raises(whole, layer, skip, target):
    raise RuntimeError("no such instruction")


def never_skips(whole, layer, skip, target):
    return tpu.update(whole, layer, skip & False, True)


def doubles(whole, layer, skip, target):
    return tpu.update(whole.replace(grad=whole.grad * 2), layer, skip, True)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (lambda whole, layer, skip, target: tpu.update(whole, layer, skip, True), None),
        (raises, "no such instruction"),
        pytest.param(never_skips, "skipped step", marks=pytest.mark.slow),
        (doubles, "differ"),
    ],
)
def test_auto_checks_the_kernel_on_the_device(kernel, fault, monkeypatch):
    """The CPU stands in for a chip that has a kernel."""
    monkeypatch.setattr(Target, "is_interpreted", False)
    monkeypatch.setattr(Target, "may_be_split", False)
    use_kernel(kernel, monkeypatch)
    monkeypatch.setattr(trials, "_faults", {})
    if fault is None:
        assert updates("collage_6byte", ADAMW, "auto", normal(0))["matrix"].kernel == "pallas"
        return
    with pytest.warns(policies.KernelWarning, match=fault):
        assert updates("collage_6byte", ADAMW, "auto", normal(0))["matrix"].kernel == "xla"


@pytest.mark.slow
def test_the_check_passes_a_kernel_for_one_byte_of_state(monkeypatch):
    monkeypatch.setattr(Target, "is_interpreted", False)
    monkeypatch.setattr(Target, "may_be_split", False)
    use_kernel(lambda *args: tpu.update(*args[:3], True), monkeypatch)
    monkeypatch.setattr(trials, "_faults", {})
    assert updates("collage_5byte", ADAMW, "auto", normal(0))["matrix"].kernel == "pallas"


ON_CPU = [("collage_plus", compiler) for compiler in COMPILERS]
OTHERS_ON_CPU = [
    ("collage_6byte", "cpu"),
    ("collage_5byte", "excess_precision"),
    ("collage_scalify", "cpu"),
    ("bf16", "excess_precision"),
]


@pytest.mark.parametrize("case", mostly_slow([*ON_CPU, *OTHERS_ON_CPU], *ON_CPU), ids="-".join)
def test_the_cpus_arrangement_takes_the_same_steps(case, monkeypatch):
    name, compile = case[0], COMPILERS[case[1]]
    expected = train(name, "xla")
    monkeypatch.setattr(cpu, "_LEAST", 1)
    assert_same_training(train(name, "xla", compile=compile), expected)


def test_the_cpus_arrangement_takes_narrow_state_and_has_a_derivative(monkeypatch):
    policy, weights = policies.get("collage_plus"), normal(0)
    tx = policy.wrap(optax.chain(optax.ema(0.5, accumulator_dtype="bfloat16"), optax.sgd(0.5)))
    params, state = policy.cast(weights), tx.init(weights)

    def slope():
        def total(grads):
            return tx.update(grads, state, params)[0]["matrix"].sum()

        return jax.jit(jax.grad(total))(params)["matrix"]

    large = slope()
    monkeypatch.setattr(cpu, "_LEAST", 2**30)
    assert bits(large) == bits(slope())


def test_inside_shard_map_the_xla_path_serves():
    policy, weights = policies.get("collage_8bit"), normal(0, {"stack": (2, 32, 128)})
    tx = policy.wrap(optax.adamw(1e-3), kernel="pallas")
    inputs = (policy.cast(weights), tx.init(weights), policy.cast(weights))
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    update = jax.shard_map(tx.apply, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    assert (kernels_in(tx.apply, *inputs), kernels_in(update, *inputs)) == (1, 0)


def test_an_optimizer_that_has_been_on_a_mesh_still_serves_one_device():
    policy, weights = policies.get("collage_8bit"), normal(0, {"stack": (2, 32, 128)})
    tx = policy.wrap(optax.adamw(1e-3), kernel="pallas")
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    tx.init(jax.device_put(weights, NamedSharding(mesh, PartitionSpec("x"))))
    params = jax.device_put(policy.cast(weights), jax.devices()[0])
    _, state = jax.jit(tx.apply)(params, tx.init(weights), params)
    assert state.count == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", mostly_slow(BLOCK_PRESETS, "collage_8bit", "collage_6byte"))
@pytest.mark.parametrize("fold", [False, True])
def test_the_tpus_arrangements_take_the_same_steps(name, fold, monkeypatch):
    expected, start = train(name, "xla"), xla.start
    monkeypatch.setattr(cpu, "_LEAST", 2**30)
    monkeypatch.setattr(
        xla, "start", lambda whole, *_: start(whole, None, "tpu", fold and len(whole.shape) > 1)
    )
    assert_same_training(train(name, "xla"), expected)


def test_scales_found_in_bytes_are_the_same():
    formats = [storage.get(name) for name in ("int8_block", "uint8_block")]
    old, new = (normal(seed, {"a": (96, 40), "b": (96, 40)}) for seed in (0, 1))
    old, new = ([x["a"], x["b"] ** 2] for x in (old, new))
    tensors = [format.store(value) for format, value in zip(formats, old, strict=True)]
    for values in (old, new, [new[0], new[1].at[3, 3].set(jnp.inf)]):
        kept, *found = block.find_scales_in_bytes(tensors, values)
        assert bits(kept) == bits([tensor.scale for tensor in tensors])
        assert bits(found) == bits(find_scales(formats, kept, values))
