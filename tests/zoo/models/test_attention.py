"""Each lean form of attention gives the plain form's values and gradients."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import policies
from tests.helpers import mostly_slow, relative_error
from zoo.data import Text
from zoo.models import ModelConfig, placement, weights
from zoo.models.layers import dot_product, fused_attention, online_softmax
from zoo.models.layers.masks import Mask
from zoo.runtime import meshes


def split_over(**mesh):
    return placement.Placement(meshes.make_mesh(meshes.MeshConfig(**mesh), 2))


def text_loss(model, batch):
    return Text().loss(model, batch)[0]


def inputs_of(length, key_heads):
    rng = np.random.default_rng(0)
    return [
        rng.normal(0, 0.4, (2, length, heads, 64)).astype("bfloat16")
        for heads in (2, key_heads, key_heads, 2)
    ]


SINKS = np.array([[3.0, -1.0], [0.5, 5.0]])  # Some take most of a softmax, and some little.


def both_passes(attend, mask, length, key_heads, dtype="float32", sinks=None):
    *inputs, gradient = (x.astype(dtype) for x in inputs_of(length, key_heads))
    inputs += [] if sinks is None else [sinks.astype(dtype)]

    @jax.jit
    def run(mask, *inputs):
        result, pullback = jax.vjp(lambda q, k, v, *sinks: attend(q, k, v, mask, *sinks), *inputs)
        return result, *pullback(gradient)

    return [np.float32(x) for x in run(mask, *inputs)]


def seen_by(mask, length):
    seen = np.ones((2, 1, length, length), bool)
    if mask.causal:
        seen = np.tril(seen)
    if mask.reach is not None and (mask.sliding is None or mask.sliding):
        seen = np.triu(np.tril(seen, mask.reach), -mask.reach)
    for row in range(2):
        if mask.kept is not None:
            seen[row] &= mask.kept[row]
        if mask.segments is not None:
            seen[row] &= np.equal.outer(mask.segments[row], mask.segments[row])
    return seen


def by_numpy(mask, length, key_heads, sinks=None):
    """Attention and its gradients, from the definitions."""
    query, key, value, gradient = (
        np.float64(x).swapaxes(1, 2) for x in inputs_of(length, key_heads)
    )
    shares = np.exp(query @ key.mT) * seen_by(mask, length)
    shares /= shares.sum(-1, keepdims=True) + (
        0 if sinks is None else np.exp(sinks)[..., None, None]
    )
    result = shares @ value
    scores = shares * (gradient @ value.mT - (gradient * result).sum(-1, keepdims=True))
    shared = (scores.mT @ query, shares.mT @ gradient)
    shared = (x.sum(1, keepdims=True) if key_heads == 1 else x for x in shared)
    found = [x.swapaxes(1, 2) for x in (result, scores @ key, *shared)]
    # To raise a sink is to lower all the scores beside it.
    return found if sinks is None else [*found, -scores.sum((2, 3))]


def mask_of(kind, length):
    share = np.arange(length) / length
    packed = np.int32([(1 + 4 * share).astype(int) * (share < 0.9), 1 + (share > 0.4)])
    window = {"reach": length // 7}
    parts = {
        "causal": {"causal": True},
        "padded": {"kept": np.random.default_rng(0).random((2, length)) < 0.7},
        "packed": {"segments": packed},
        "window": window,
        "local": {**window, "sliding": np.True_},
        "global": {**window, "sliding": np.False_},
        "sinks": {},
    }
    return Mask(**{key: value for name in kind.split() for key, value in parts[name].items()})


def error(attend, kind, length, key_heads, dtype="float32"):
    case, sinks = (mask_of(kind, length), length, key_heads), SINKS if "sinks" in kind else None
    pairs = zip(both_passes(attend, *case, dtype, sinks), by_numpy(*case, sinks), strict=True)
    return max(relative_error(*pair) for pair in pairs)


KINDS = ["causal", "causal packed", "causal window", "causal packed local", "causal global"]
KINDS += ["window", "packed local", "padded", "causal sinks", "causal packed local sinks"]


@pytest.mark.parametrize(
    "kind",
    mostly_slow(
        ["causal packed", "padded", "packed local", "causal window sinks", "causal global"],
        "causal packed",
    ),
)
def test_the_tpu_kernel_in_interpret_mode(kind):
    key_heads, mesh = (1, {"data": 1, "tensor": 2}) if "causal" in kind else (2, {"data": 2})
    splash = functools.partial(fused_attention.splash, interpret=True)
    attend = fused_attention.on_each_device(split_over(**mesh), splash)
    assert error(attend, kind, 384, key_heads, "bfloat16") < 0.01


@pytest.mark.parametrize("kind", mostly_slow(KINDS, "causal window", "causal packed local sinks"))
def test_the_gpu_kernels_call_in_its_xla_form(kind):
    call = functools.partial(fused_attention.cudnn, implementation="xla")
    assert error(fused_attention.on_each_device(split_over(data=2), call), kind, 24, 1) < 1e-5


def test_the_gpu_kernel_on_one_key_head_at_a_time(monkeypatch):
    monkeypatch.setattr(fused_attention, "MOST_AT_ONCE", 1)
    rng, mask = np.random.default_rng(0), mask_of("causal packed", 24)
    inputs = [np.float32(rng.normal(size=(2, 24, heads, 8))) for heads in (6, 2, 2)]
    call = jax.jit(functools.partial(fused_attention.cudnn, implementation="xla"))
    expected = jax.jit(dot_product.plain)(*inputs, mask, indices=np.arange(24))
    assert relative_error(call(*inputs, mask), expected) < 1e-5
    assert "scan" in str(call.trace(*inputs, mask).jaxpr)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(online_softmax, "BLOCK", 8)


@pytest.mark.parametrize(
    ("kind", "key_heads", "mesh"),
    [
        ("causal packed local", 1, {"data": 2}),
        ("padded", 2, {}),
        ("causal global sinks", 1, {"data": 1, "tensor": 2}),
    ],
)
def test_blockwise_attention_with_a_last_short_block(kind, key_heads, mesh, small_blocks):
    attend = functools.partial(dot_product.blockwise, indices=np.arange(61))
    with placement.current(split_over(**mesh) if mesh else None):
        assert error(attend, kind, 61, key_heads) < 1e-5


def test_plain_attention_with_sinks():
    attend = functools.partial(dot_product.plain, indices=np.arange(24))
    assert error(attend, "causal packed window sinks", 24, 1) < 1e-5


def test_blockwise_attention_keeps_large_scores_in_float32():
    """In bfloat16, scores near 100 would be off by up to a quarter."""
    query, key, value, _ = inputs_of(600, 1)
    attend = functools.partial(dot_product.blockwise, mask=Mask(), indices=np.arange(600))
    query, key, value = (np.float32(x) for x in (query * 32, key, value))
    found = jax.jit(policies.get("bf16").transform(lambda _, *x: attend(*x)))({}, query, key, value)
    expected = jax.jit(dot_product.plain)(query, key, value, Mask(), indices=np.arange(600))
    assert relative_error(found, expected) < 0.004


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "tolerance"),
    [
        (policies.get("mixed_fp16"), 0.002),
        (policies.get("mixed_bf16").replace(fp8=policies.Fp8(scaling="block")), 0.12),
    ],
)
def test_blockwise_attentions_faint_gradients_under_a_policy(policy, tolerance, small_blocks):
    """Without a scale, float16 and fp8 would round these gradients to zero."""
    *inputs, gradient = (x.astype("f4") for x in inputs_of(24, 1))
    mask, offsets = mask_of("causal packed", 24), [np.zeros_like(x) for x in inputs]

    def loss(offsets):
        moved = map(jnp.add, inputs, offsets)
        return 1e-8 * jnp.sum(dot_product.blockwise(*moved, mask, indices=np.arange(24)) * gradient)

    state = policy.wrap(optax.sgd(1)).init(offsets)
    found = policies.gradient_tree(jax.jit(policy.value_and_grad(loss))(offsets, state)[1])
    errors = map(relative_error, (1e8 * x for x in found), by_numpy(mask, 24, 1)[1:])
    assert max(errors) < tolerance


def test_blockwise_attention_is_not_saved_in_fp8(small_blocks):
    """Its backward pass subtracts two nearly equal terms, which would magnify their errors."""
    attend = functools.partial(dot_product.blockwise, mask=Mask(), indices=np.arange(24))
    policy = policies.get("bf16").replace(saved_activations="float8")
    run = policy.transform(lambda _, *inputs: attend(*inputs))
    kept = jax.eval_shape(lambda *inputs: jax.vjp(run, {}, *inputs)[1], *inputs_of(24, 2)[:3])
    large = [x.dtype.name for x in jax.tree.leaves(kept) if x.shape == (2, 24, 2, 64)]
    assert large == ["bfloat16"] * 4


@pytest.mark.parametrize("causal", [True, False])
def test_blockwise_attention_visits_only_the_tiles_that_it_needs(causal, small_blocks):
    """A NaN among a tile's values spoils its queries, even if the mask hides it."""
    query, key, value, _ = (x.astype("f4") for x in inputs_of(64, 1))

    @jax.jit
    def spoilt(value, mask):
        attend = functools.partial(dot_product.blockwise, indices=np.arange(64))
        result, pullback = jax.vjp(lambda query: attend(query, key, value, mask), query)
        return jnp.isnan(jnp.stack([result, *pullback(query)])).reshape(2, 2, 8, -1).any(-1)

    index = np.tile(np.arange(64), (2, 1))
    whole = Mask(causal=causal, reach=9, sliding=False, kept=index >= 0, segments=index * 0 + 1)
    packed = np.int32([(1 + index[0] // 20) * (index[0] < 52), 1 + (index[0] > 40)])
    changes = [{}, {"sliding": True}, {"segments": packed}, {"kept": index // 16 != [[1], [3]]}]
    for mask in (whole.replace(**change) for change in changes):
        needed = seen_by(mask, 64).reshape(2, 8, 8, 8, 8).any((2, 4))
        for block in range(8):
            poisoned = np.where(index[..., None, None] // 8 == block, np.nan, value)
            with placement.current(split_over(data=2)):  # Each device skips by its own row.
                assert (np.asarray(spoilt(poisoned, mask)) == needed[..., block]).all()


class OnATpu(placement.Placement):
    device = types.SimpleNamespace(platform="tpu")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "modernbert"])
def test_packed_rows_and_windows_lower_to_tpu_kernels_in_both_passes(family):
    shape = {"family": family, "window": 100, "layer_pattern": "LG", "remat": "full"}
    model = weights.abstract(ModelConfig(**shape).completed(32, 384))
    tokens, policy = jax.ShapeDtypeStruct((2, 384), np.int32), policies.get("collage_plus")
    batch = {"inputs": tokens, "targets": tokens, "weights": tokens.update(dtype=np.float32)}
    batch["mask" if model.config.is_encoder else "segments"] = tokens

    def gradients(model, batch):
        with placement.current(OnATpu(split_over(data=2).mesh)):
            return policy.value_and_grad(text_loss)(*policy.prepare(model, optax.sgd(1)), batch)

    text = jax.jit(gradients).trace(model, batch).lower(lowering_platforms=("tpu",)).as_text()
    for kernel in ("fwd", "dq", "dkv"):  # one for local layers, and one for global ones
        assert text.count(f'kernel_name = "splash_mha_{kernel}_segmented') >= 2
    assert "256x384x" not in text and "384x384x" not in text


@pytest.mark.parametrize(
    ("kind", "length", "width", "capability", "applies"),
    [
        ("causal packed local", 64, 128, "8.0", True),
        ("causal packed", 64, 256, "9.0", True),
        ("causal", 63, 64, "9.0", False),
        ("causal", 64, 256, "8.0", False),
        ("causal", 64, 512, "9.0", False),
        ("causal sinks", 2**15, 64, "8.0", True),
        ("causal sinks", 64, 128, "8.0", False),
        ("causal window sinks", 2**15, 64, "9.0", False),
        ("padded", 64, 64, "9.0", True),
        ("causal window", 2**15, 128, "8.9", True),
        ("causal packed", 2**15, 128, "8.9", False),
        ("window", 2**15, 64, "9.0", False),
    ],
)
def test_where_cudnn_applies(kind, length, width, capability, applies):
    class OnAGpu(placement.Placement):
        device = types.SimpleNamespace(
            platform="gpu", device_kind="NVIDIA", compute_capability=capability
        )

    where, mask = OnAGpu(split_over(data=2).mesh), mask_of(kind, length)
    kernel = fused_attention.choose(where, (2, length, 2, width), mask, "sinks" in kind)
    assert (kernel is not None) == applies


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("causal window", {"local_window_size"}),
        ("causal packed window", {"local_window_size", "mask"}),
        ("padded", {"key_value_seq_lengths"}),
        ("padded window", {"mask"}),
    ],
)
def test_cudnn_is_told_what_it_can_skip(kind, given, monkeypatch):
    found = {}
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *_, **kw: found.update(kw))
    jax.eval_shape(fused_attention.cudnn, *inputs_of(24, 2)[:3], mask_of(kind, 24))
    assert set(found) - {"implementation", "scale", "is_causal"} == given


def test_blockwise_attention_with_other_indices_in_each_row(small_blocks):
    """As when a prompt is read into a cache whose rows have unequal lengths."""
    query, key, value, _ = (x.astype("f4") for x in inputs_of(60, 1))
    starts, mask = (0, 30), mask_of("causal window", 60)
    indices = np.stack([np.arange(start, start + 20) for start in starts])
    picked = np.take_along_axis(query, indices[..., None, None], 1)
    found = jax.jit(lambda: dot_product.blockwise(picked, key, value, mask, indices=indices))()
    expected = np.take_along_axis(by_numpy(mask, 60, 1)[0], indices[..., None, None], 1)
    assert relative_error(found, expected) < 1e-5


def test_blockwise_dropout_is_independent_and_the_same_in_both_passes_on_any_mesh(small_blocks):
    """With the identity for values, the result is the weights after dropout."""
    query, key, _, gradient = (x.astype("f4") for x in inputs_of(60, 1))
    identity = np.tile(np.eye(60, 64, dtype="f4")[:, None], (2, 1, 1, 1))
    options = {"indices": np.arange(60), "dropout": 0.25, "dropout_key": jax.random.key(0)}

    def run(attend):
        result, pullback = jax.vjp(attend, query, key, identity)
        return result, *pullback(gradient)

    def dropping(*inputs):
        return dot_product.blockwise(*inputs, Mask(), **options)

    found = jax.jit(lambda: run(dropping))()
    is_kept = np.asarray(found[0])[..., :60] != 0

    def with_that_noise(query, key, value):
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkd->bqhk", query, key[:, :, 0]))
        return jnp.einsum("bqhk,bkd->bqhd", weights * is_kept / 0.75, value[:, :, 0])

    assert max(map(relative_error, found, jax.jit(lambda: run(with_that_noise))())) < 1e-5
    assert is_kept.mean() == pytest.approx(0.75, abs=0.02)
    for axis, shift in enumerate((1, 8, 1, 8)):  # the next row, head or block
        agreement = np.mean(is_kept == np.roll(is_kept, shift, axis))
        assert agreement == pytest.approx(0.75**2 + 0.25**2, abs=0.03)
    with placement.current(split_over(data=1, tensor=2)):
        assert relative_error(jax.jit(dropping)(query, key, identity), found[0]) < 1e-5
