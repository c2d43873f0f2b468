"""Ordinary Flax programs, as `(model, input)`. Each works with no policy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

BF16 = jnp.bfloat16


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


ROWS, SEQUENCES, IMAGES = normal(4, 8), normal(2, 4, 8), normal(2, 4, 4, 3)
IDS = jnp.array([[1, 5, 2], [0, 5, 5]])


def dense(rngs, **options):
    return nnx.Linear(8, 8, rngs=rngs, **options)


class Program(nnx.Module):
    """`call(self, x)`, on a module with the given attributes."""

    def __init__(self, call, **attributes):
        self.call = call
        for name, value in attributes.items():
            setattr(self, name, value)

    def __call__(self, x):
        return self.call(self, x)


def average_into_a_parameter(self, x):
    self.codes[...] = (self.codes[...] + x.mean(0)) / 2
    return self.layer(x) * self.codes[...]


def write_a_narrow_cache(self, x):
    self.cache[...] = lax.dynamic_update_slice(self.cache[...], self.layer(x.astype(BF16)), (2, 0))
    return self.cache[...]


def replace_a_narrow_cache(self, x):
    self.cache.set_value(self.cache[...] + self.layer(x.astype(BF16)))
    return self.cache[...]


def make_a_cache(self, x):
    if self.cache is None:
        self.cache = nnx.data(nnx.Cache(jnp.zeros_like(x)))
    self.cache[...] += self.layer(x)
    return self.cache[...]


def change_attributes(self, x):
    self.calls += 1
    self.total = self.total + x.sum()
    self.first, self.second = self.second, self.first
    self.history.append(nnx.Cache(x.mean()))
    if hasattr(self, "once"):
        del self.once
    return self.first(x) - 2 * self.second(x)


def rewrite_parameters(self, x):
    self.first.kernel[...] = self.first.kernel[...].T
    self.second.kernel[...] = self.second.kernel[...].astype(jnp.float8_e4m3fn).astype(jnp.float32)
    return self.first(x) + self.second(x)


def share_a_new_variable(self, x):
    if not hasattr(self, "count"):
        self.count = self.same = nnx.Cache(jnp.int32(0))
    self.count[...] += 1
    return self.layer(x) * self.same[...]


def sow(self, x):
    self.sow(nnx.Intermediate, "seen", y := self.layer(x))
    return y


def scan_layers(self, x, axis=0):
    step = nnx.remat(lambda x, layer: jnp.tanh(layer(x)))
    return nnx.scan(step, in_axes=(nnx.Carry, axis), out_axes=nnx.Carry)(x, self.layers)


def stack(make, rngs, axis=0):
    return nnx.vmap(lambda key: make(nnx.Rngs(key)), out_axes=axis)(jax.random.split(rngs(), 2))


def branch(self, x):
    return nnx.cond(x.sum() > 0, lambda m, x: m(x), lambda m, x: -m(x), self.layer, x)


def experts(self, x):
    return lax.ragged_dot(x, self.kernels[...], jnp.array([3, 0, 1]))


def own_narrow_matmuls(self, x):
    x, kernel = x.astype(BF16), self.layer.kernel[...].astype(BF16)
    return x @ kernel, jnp.dot(x, kernel, preferred_element_type=jnp.float32)


def decoding_attention(rngs):
    attention = nnx.MultiHeadAttention(2, 8, decode=True, rngs=rngs)
    attention.init_cache(SEQUENCES.shape)
    return attention, SEQUENCES[:, :1]


def normalised(rngs):
    return nnx.Sequential(dense(rngs), nnx.BatchNorm(8, rngs=rngs), dense(rngs))


NNX = {
    "linear": lambda r: (dense(r), ROWS),
    "einsum": lambda r: (nnx.Einsum("btd,dhk->bthk", (8, 2, 3), (2, 3), rngs=r), SEQUENCES),
    "embed": lambda r: (nnx.Embed(6, 8, rngs=r), IDS),
    "conv": lambda r: (nnx.Conv(3, 6, (3, 3), feature_group_count=3, rngs=r), IMAGES),
    "conv_transpose": lambda r: (nnx.ConvTranspose(3, 4, (2, 2), (2, 2), rngs=r), IMAGES),
    "batch_norm": lambda r: (normalised(r), ROWS),
    "norms": lambda r: (
        nnx.Sequential(
            nnx.GroupNorm(8, 2, rngs=r),
            nnx.InstanceNorm(8, rngs=r),
            nnx.LayerNorm(8, rngs=r),
            nnx.RMSNorm(8, rngs=r),
            nnx.PReLU(),
        ),
        SEQUENCES,
    ),
    "dropout": lambda r: (nnx.Sequential(dense(r), nnx.Dropout(0.5, rngs=r)), ROWS),
    "attention": lambda r: (nnx.MultiHeadAttention(2, 8, decode=False, rngs=r), SEQUENCES),
    "decoding": decoding_attention,
    "lstm": lambda r: (nnx.RNN(nnx.OptimizedLSTMCell(8, 4, rngs=r)), SEQUENCES),
    "gru": lambda r: (nnx.RNN(nnx.GRUCell(8, 4, rngs=r), reverse=True), SEQUENCES),
    "lora": lambda r: (nnx.LoRALinear(8, 8, lora_rank=2, rngs=r), ROWS),
    "spectral_norm": lambda r: (nnx.SpectralNorm(dense(r), rngs=r), ROWS),
    "weight_norm": lambda r: (nnx.WeightNorm(dense(r), rngs=r), ROWS),
    "linen_inside": lambda r: (nnx.bridge.ToNNX(nn.Dense(3), rngs=r).lazy_init(ROWS), ROWS),
    "written_parameter": lambda r: (
        Program(average_into_a_parameter, layer=dense(r), codes=nnx.Param(jnp.ones(8))),
        ROWS,
    ),
    "cache_on_first_call": lambda r: (Program(make_a_cache, layer=dense(r), cache=None), ROWS),
    "attributes": lambda r: (
        Program(
            change_attributes,
            first=dense(r),
            second=dense(r),
            calls=0,
            total=jnp.float32(0),
            history=nnx.List(),
            once=True,
        ),
        ROWS,
    ),
    "rewritten_parameters": lambda r: (
        Program(rewrite_parameters, first=dense(r), second=dense(r)),
        ROWS,
    ),
    "shared_new_variable": lambda r: (Program(share_a_new_variable, layer=dense(r)), ROWS),
    "sow": lambda r: (Program(sow, layer=dense(r)), ROWS),
    "scan": lambda r: (Program(scan_layers, layers=stack(normalised, r)), normal(32, 8)),
    "scan_last_axis": lambda r: (
        Program(lambda self, x: scan_layers(self, x, 1), layers=stack(dense, r, 1)),
        ROWS,
    ),
    "scanned_weight_norm": lambda r: (
        Program(scan_layers, layers=stack(lambda r: nnx.WeightNorm(dense(r), rngs=r), r)),
        ROWS,
    ),
    "vmap_and_jit": lambda r: (
        Program(
            lambda self, x: nnx.jit(nnx.vmap(lambda m, x: m(x), in_axes=(0, None)))(self.layers, x),
            layers=stack(dense, r),
        ),
        ROWS,
    ),
    "cond": lambda r: (Program(branch, layer=dense(r)), ROWS),
    "experts": lambda r: (Program(experts, kernels=nnx.Param(normal(3, 8, 8))), ROWS),
    "own_narrow_matmuls": lambda r: (Program(own_narrow_matmuls, layer=dense(r)), ROWS),
    "narrow_compute": lambda r: (
        nnx.Sequential(dense(r, dtype=BF16), nnx.LayerNorm(8, rngs=r), dense(r, dtype=jnp.float16)),
        ROWS,
    ),
    "narrow_cache": lambda r: (
        Program(
            write_a_narrow_cache,
            layer=dense(r, param_dtype=BF16),
            cache=nnx.Cache(jnp.zeros((6, 8), BF16)),
        ),
        ROWS,
    ),
    "replaced_narrow_cache": lambda r: (
        Program(
            replace_a_narrow_cache,
            layer=dense(r, param_dtype=BF16),
            cache=nnx.Cache(jnp.zeros((4, 8), BF16)),
        ),
        ROWS,
    ),
    "empty_weights": lambda r: (
        Program(
            lambda self, x: self.layer(x) + x @ self.down[...] @ self.up[...],
            layer=dense(r),
            down=nnx.Param(jnp.ones((8, 0))),
            up=nnx.Param(jnp.ones((0, 8))),
        ),
        ROWS,
    ),
    "empty_batch": lambda r: (
        Program(
            lambda self, x: jnp.concatenate([self.layer(x[:0]), self.layer(x)]), layer=dense(r)
        ),
        ROWS,
    ),
}


class LinenProgram(nn.Module):
    call: object

    @nn.compact
    def __call__(self, x):
        return self.call(self, x)


def count_and_sow(self, x):
    count = self.variable("counters", "calls", lambda: jnp.float32(1000))
    count.value += 1
    self.sow("intermediates", "seen", y := nn.Dense(8)(x))
    return y


def slow_average(self, x):
    average = self.variable("codebook", "average", lambda: jnp.ones(8))
    average.value = 0.999 * average.value + 0.001 * (y := nn.Dense(8)(x))[0]
    return y


def narrow_cache(self, x):
    cache = self.variable("cache", "rows", jnp.zeros, (6, 8), BF16)
    rows = nn.Dense(8, param_dtype=BF16)(x.astype(BF16))
    cache.value = lax.dynamic_update_slice(cache.value, rows + cache.value[:4], (2, 0))
    return cache.value


class Cell(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(8)(x)), None


def scanned(_, x):
    layers = nn.scan(nn.remat(Cell), {"params": 0}, split_rngs={"params": True}, length=2)
    return layers()(x, None)[0]


LINEN = {
    "batch_norm": (lambda _, x: nn.BatchNorm(False)(nn.Conv(4, (2, 2))(x)), IMAGES),
    "dropout": (lambda _, x: nn.Dropout(0.5, deterministic=False)(nn.Dense(8)(x)), ROWS),
    "attention": (lambda _, x: nn.MultiHeadAttention(2)(nn.RMSNorm()(x)), SEQUENCES),
    "lstm": (lambda _, x: nn.RNN(nn.LSTMCell(4))(x), SEQUENCES),
    "spectral_norm": (lambda _, x: nn.SpectralNorm(nn.Dense(8))(x, update_stats=True), ROWS),
    "weight_norm": (lambda _, x: nn.WeightNorm(nn.Dense(8))(x), ROWS),
    "scan": (scanned, ROWS),
    "own_collections": (count_and_sow, ROWS),
    "narrow_cache": (narrow_cache, ROWS),
    "slow_average": (slow_average, ROWS),
    "narrow_compute": (lambda _, x: nn.Dense(8, dtype=BF16)(nn.Embed(6, 8)(x)), IDS),
}
