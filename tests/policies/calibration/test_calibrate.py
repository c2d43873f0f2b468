"""`policies.calibrate`, on models from outside the zoo, against evaluating each choice."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import policies
from policies import Fp8, Policy, PolicyError
from policies.calibration import choice, ladders, probe
from policies.calibration.sites import Site, locator, overrides
from policies.extend import calibration, paths
from tests.helpers import bits, mostly_slow

RNG = np.random.default_rng(0)
BATCHES = list(RNG.normal(size=(4, 128, 64)).astype("f"))
UNSEEN = RNG.normal(size=(2048, 64)).astype("f")
KERNELS = RNG.normal(size=(3, 64, 64)).astype("f") / 8
GAINS = (0.03, 1.0, 0.1)  # how much each branch adds to the result, and so to its error


class Branches(nnx.Module):
    def __init__(self):
        self.layers = nnx.List(
            nnx.Linear(64, 64, kernel_init=nnx.initializers.constant(kernel), rngs=nnx.Rngs(0))
            for kernel in KERNELS
        )
        self.calls = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return sum(gain * layer(x) for gain, layer in zip(GAINS, self.layers, strict=True))


def labelled(x):
    """Noisy targets, at which the model is as good as trained."""
    return x, x @ np.tensordot(GAINS, KERNELS, 1).astype("f") + 0.2 * RNG.normal(
        size=x.shape
    ).astype("f")


def loss_fn(model, batch):
    return jnp.mean(jnp.sum((model(batch[0]) - batch[1]) ** 2, -1))


DATA, HELD_OUT = list(map(labelled, BATCHES)), labelled(UNSEEN)


def calibrated(policy, budget, loss=loss_fn, model=None, data=DATA):
    return calibration(policy, loss, model or Branches(), data, budget, None, None, False)


def held_out_loss(policy):
    model, _ = policy.prepare(Branches(), optax.sgd(1), wrt=nnx.LoRAParam, dither=False)
    return float(nnx.jit(policy.transform(loss_fn))(model, HELD_OUT))


@pytest.mark.parametrize(
    ("policy", "field", "middle"),
    [
        (Policy(fp8=Fp8(scaling="nvfp4")), "fp8", Fp8(scaling="rowwise")),
        (Policy(frozen="nf4"), "frozen", "int8"),
        pytest.param(Policy(serving="q4_0"), "serving", "q8_0", marks=pytest.mark.slow),
    ],
    ids=["fp8", "frozen", "serving"],
)
def test_only_the_sensitive_layer_is_widened_and_only_as_far_as_needed(policy, field, middle):
    model, budget = Branches(), 0.2
    before = bits(nnx.state(model))
    found = calibrated(policy, budget, model=model)
    assert found.policy == policy.replace(overrides={"layers/1/kernel": {field: middle}})
    assert "layers/*/kernel  484" in str(found) and bits(nnx.state(model)) == before
    assert Policy.from_json(found.policy.to_json()) == found.policy
    wide = held_out_loss(Policy())
    assert held_out_loss(found.policy) - wide < budget < held_out_loss(policy) - wide
    assert 0 < found.cost <= budget
    if field == "fp8":
        assert found.speedup == pytest.approx(3 / (1 / 4 + 1 / 2 + 1 / 4))
    else:
        scales = 2 / 64 if field == "frozen" else 2 / 32
        assert found.bytes_per_weight == pytest.approx((0.5 + 1 + 0.5) / 3 + scales)


@pytest.mark.parametrize(
    ("name", "speedup"),
    [("collage_int8", 1.5), pytest.param("collage_scalify", 2, marks=pytest.mark.slow)],
)
def test_a_policy_within_the_budget_is_kept_and_no_budget_widens_all(name, speedup, capsys):
    policy = policies.get(name)
    found = calibrated(policy, 10)
    assert (found.policy, found.speedup) == (policy, pytest.approx(speedup))
    assert policies.calibrate(policy, loss_fn, Branches(), iter(DATA), 0) == policy.replace(
        fp8=None
    )
    shown = capsys.readouterr()
    assert not shown.out and "Measuring each matmul" in shown.err and "kernel  ..." in shown.err


def test_the_last_layers_may_take_a_wider_recipe_but_not_the_policys_own():
    found = calibrated(policy := policies.get("collage_nvfp4"), float("inf"))
    assert found.policy == policy.replace(
        overrides={"layers/2/kernel": {"fp8": Fp8(scaling="rowwise")}}
    )
    assert "kernel  448\n4 = nvfp4    8 = fp8 (rowwise)\n" in str(found)


def test_the_probe_gives_each_tokens_first_order_change():
    w, (x, g) = RNG.normal(size=(2, 64, 64)).astype("f"), BATCHES[:2]

    def loss(params, x):
        """The outer loop is over layers, and the inner one over tiles of tokens."""

        def layer(total, w):
            tiles = jax.lax.map(jax.checkpoint(lambda tile: tile @ w), x.reshape(4, -1, 64))
            return total + jnp.sum(tiles.reshape(g.shape) * g), None

        return jax.lax.scan(layer, 0.0, params["blocks"]["w"])[0]

    params, policy = {"blocks": {"w": w}}, Policy(fp8=Fp8())
    ladder = ladders.Matmuls(policy, params, {"blocks/w"})
    sites, flops = probe.measure(ladder, loss, params, [x, x], ["blocks"])
    assert [site.place.at(site.place.layer) for site in sites] == ["blocks/0/w", "blocks/1/w"]
    assert flops == sum(site.flops for site in sites) == 2 * 2 * 128 * 64 * 64
    for site, layer in zip(sites, w, strict=True):
        narrow = [each.astype(jnp.float8_e4m3fn).astype("f") for each in (x * 64, layer * 64)]
        by_token = np.sum(g * (narrow[0] @ narrow[1] / 64**2 - x @ layer), -1)
        assert site.variance[0] == pytest.approx(np.sum(by_token**2) / 2, rel=0.01)
        assert 0.004 < site.gradient_error[0] < 0.01  # e5m2 has about 0.003, and e4m3 0.0007


def test_a_matmul_whose_gradient_underflows_is_widened_though_its_loss_is_exact():
    @jax.custom_vjp
    def lopsided(y):
        return y

    lopsided.defvjp(lambda y: (y, None), lambda _, g: (g * jnp.array([1.125, 1e-12]),))

    def loss(params, x):
        return jnp.sum(x @ params["even"] + lopsided(x @ params["uneven"]))

    params = {"even": jnp.eye(2), "uneven": jnp.diag(jnp.array([0.0, 1.0]))}
    found = calibrated(Policy(fp8=Fp8()), 0.01, loss, params, [jnp.ones((1, 2))])
    assert [each.pattern for each in found.policy.overrides] == ["uneven"]


def test_the_matmuls_between_activations_are_one_choice():
    def loss(params, x):
        return jnp.sum(jnp.eye(2) * (x.T @ x)) + jnp.sum(jnp.ones(2) @ params["w"])

    found = calibrated(Policy(fp8=Fp8()), 0.01, loss, {"w": jnp.eye(2)}, [jnp.eye(2) * 1.06])
    assert found.policy == Policy(fp8=Fp8(attention=False))


def test_a_table_that_is_only_looked_up_is_chosen_for_too():
    class Model(nnx.Module):
        def __init__(self):
            self.table = nnx.Param(KERNELS[0])
            self.kernel = nnx.Param(KERNELS[1])

    def loss(model, ids):
        rows = model.table[...][ids]
        return jnp.sum((rows - KERNELS[0]) ** 2 + 0.1 * (rows - KERNELS[0]) * KERNELS[2]) + jnp.sum(
            1e-6 * rows @ model.kernel[...]
        )

    found = calibrated(Policy(frozen="nf4"), 0.05, loss, Model(), [np.arange(64)])
    assert found.policy == Policy(frozen="nf4", overrides={"table": {"frozen": "int8"}})


class Mixed(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(32, (3,))(x.reshape(-1, 8, 8)).reshape(len(x), -1)
        experts = self.param("experts", linen.initializers.normal(0.06), (2, 256, 64))
        x = jax.lax.ragged_dot(x, experts, jnp.array([len(x) // 2] * 2))
        return linen.Dense(64)(x + 0.01 * linen.Dense(64)(x))


@pytest.mark.parametrize("name", mostly_slow(["collage_fp8", "collage_qlora"], "collage_fp8"))
def test_a_linen_model_with_a_convolution_and_experts_and_batches_of_two_arguments(name):
    params = Mixed().init(jax.random.key(0), BATCHES[0])
    data = [(x, Mixed().apply(params, x) + 0.1 * x[::-1]) for x in BATCHES]

    def loss(params, x, y):
        return jnp.mean(jnp.sum((Mixed().apply(params, x) - y) ** 2, -1)), {"unused": 0}

    policy = policies.get(name)
    found = calibrated(policy, 0.01, loss, params, data)
    widened = {each.pattern for each in found.policy.overrides}
    assert widened >= {"params/experts", "params/Dense_0/kernel"} and found.cost <= 0.01
    assert "params/Dense_1/kernel" not in widened


def site(name, rungs=("nf4", "int8", "bfloat16"), stacks=(), layer=0, among=()):
    place = locator(dict.fromkeys(among, np.ones((1, 1))), stacks)(name, layer)
    return Site(place, name, rungs, 0, 1, None, None)


class Priced(ladders.Served):
    def price(self, site, rung):
        return 1 + site.rungs.index(rung)


@pytest.mark.parametrize("seed", range(3))
def test_the_choice_is_the_best_of_all_with_few_bands_and_fused_weights_alike(seed, monkeypatch):
    monkeypatch.setattr(choice, "MOST_BANDS", 2)
    names = itertools.product(("blocks/gate/kernel", "blocks/up/kernel"), range(5))
    sites = [site(name, stacks=["blocks"], layer=layer) for name, layer in names]
    table = np.random.default_rng(seed).random((10, 1)) ** 3 * [1, 0.1, 0]
    costs = {each.place: row for each, row in zip(sites, table, strict=True)}
    found = list(choice.cheapest(Priced(None, None, ()), sites, costs, 0.6).values())
    allowed = [
        rungs * 2
        for rungs in itertools.product(range(3), repeat=5)
        if np.count_nonzero(np.diff(rungs)) < 2 and table[range(10), rungs * 2].sum() <= 0.6
    ]
    assert tuple(found) in allowed and sum(found) == min(map(sum, allowed))


def test_overrides_reach_just_their_own_weights():
    chosen = {"w": 1, "a/w": 0, "odd[x]/w": 2, "Block_1/w": 1, "Block_2/w": 1, "Block_12/w": 0}
    chosen |= {f"layers/{n}/k": int(n in (1, 2, 3, 11)) for n in range(12)}
    sites = [site(name, among=chosen) for name in chosen]
    found = overrides("frozen", sites, {each.place: chosen[each.name] for each in sites})
    policy = Policy(frozen="nf4", overrides=found)
    assert [policy.at(each.name).frozen for each in sites] == [
        each.rungs[chosen[each.name]] for each in sites
    ]
    patterns = [each.pattern for each in found]
    assert [x for x in patterns if paths.matches("layers", x)] == ["layers/1:4/k", "layers/11/k"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy": "collage_fp8"}, r"takes a Policy, such as policies.get\(NAME\)"),
        ({"policy": policies.get("bf16")}, "bf16 sets no fp8, frozen or serving"),
        ({"field": "frozen"}, "collage_fp8 sets no frozen"),
        ({"field": "fp4"}, "field"),
        ({"budget": -1}, "must be a number from 0"),
        ({"budget": float("nan")}, "must be a number from 0"),
        ({"batches": []}, "no batches"),
        ({"batches": {"x": UNSEEN}}, "put a single one in a list"),
        ({"batches": itertools.repeat(DATA[0])}, "up to 1,024 batches"),
        ({"loss_fn": lambda model, batch: model(batch[0])}, "one floating-point number"),
        ({"loss_fn": lambda model, batch: batch[0].sum()}, "narrows no matmul"),
        ({"loss_fn": lambda model, batch: loss_fn(model, batch) / 0}, "loss is inf"),
    ],
)
def test_bad_input_is_refused_with_its_cause(changes, message):
    given = {"policy": policies.get("collage_fp8"), "loss_fn": loss_fn, "batches": DATA[:1]}
    with pytest.raises(PolicyError, match=message):
        policies.calibrate(model=Branches(), **given | changes)
