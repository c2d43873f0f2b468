"""`zoo.Trainer`, as a notebook uses it."""

import collections
import contextlib
import json
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import policies
import zoo
from tests.helpers import bits, flat, mostly_slow, relative_error
from tests.zoo import runs
from tests.zoo.data.helpers import write_tokenizer
from zoo.errors import UserError
from zoo.training import DivergedError, Evaluation, WeightsAndBiases
from zoo.training.step import Step
from zoo.training.trainer import as_numbers

LLAMA = runs.ROOT / "tests/zoo/models/reference/llama"
RNG = np.random.default_rng(0)
POINTS = [{"x": RNG.normal(size=(4, 4)), "y": RNG.normal(size=(4, 2))} for _ in range(5)]
TOKENS = {"tokens": RNG.integers(0, 32, (4, 9))}


class Net(nnx.Module):
    """From outside the zoo: it names no axes, and has a scalar and state of its own."""

    def __init__(self, seed=0):
        self.dense, self.gain = nnx.Linear(4, 2, rngs=nnx.Rngs(seed)), nnx.Param(jnp.ones(()))
        self.calls = nnx.Variable(jnp.zeros((), int))

    def __call__(self, x):
        self.calls[...] += 1
        return self.gain[...] * self.dense(x)


def squares(model, batch, key=None):
    return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)


def next_token(model, batch, key):
    logits, targets = model(batch["tokens"][:, :-1], key=key), batch["tokens"][:, 1:]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), targets)
    return loss.mean(), {"accuracy": (logits.argmax(-1) == targets).mean()}


def on_points(**options):
    return zoo.Trainer(Net(), optax.adam(0.05), **{"policy": "fp32", "loss": squares} | options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mesh": {"fsdp": -1}, "microbatches": 2},
        {"mesh": jax.make_mesh((2, 1), ("tensor", "data"))},
    ],
    ids=["default", "fsdp", "own mesh"],
)
def test_under_fp32_it_takes_plain_optaxs_steps(options):
    model = Net()
    optimizer, trainer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param), on_points(**options)
    for number, batch in enumerate(POINTS, 1):
        loss, grads = nnx.jit(nnx.value_and_grad(squares))(model, batch)
        optimizer.update(model, grads)
        expected = {"step": number, "loss": loss, "grad_norm": optax.tree.norm(grads), "skipped": 0}
        assert as_numbers(trainer.step(batch)) == pytest.approx(as_numbers(expected), rel=1e-5)
    assert relative_error(*(nnx.state(x, nnx.Param) for x in (trainer.model, model))) < 1e-5
    assert trainer.model.calls[...] == len(POINTS) * options.get("microbatches", 1)


def test_a_parameter_may_start_as_a_python_number():
    model = Net()
    model.gain = nnx.Param(1.0)
    trainer, expected = (
        zoo.Trainer(model, optax.adam(0.05), loss=squares),
        on_points(policy="collage_plus"),
    )
    assert bits(trainer.state) == bits(expected.state)


def test_the_given_model_stays_as_it_was_and_a_published_one_is_dithered_as_by_prepare():
    model, policy = Net(), policies.get("collage_plus")
    model.dense.kernel[...] = model.dense.kernel[...].astype("bfloat16").astype("float32")
    before = bits(nnx.state(model))
    trainer = zoo.Trainer(model, optax.adam(0.05), loss=squares, seed=3)
    expected = policies.full_precision(*policy.prepare(model, optax.adam(0.05), seed=3))
    found = trainer.spec.trained_weights(trainer.state)["dense/kernel"].whole()
    assert bits(found) == bits(expected["dense"]["kernel"]) != bits(model.dense.kernel[...])
    trainer.fit(POINTS)
    assert bits(nnx.state(model)) == before


def test_means_go_by_weights_or_rows_whatever_the_batches_sizes():
    def loss(model, batch, key):
        weights = batch.get("weights", jnp.ones(len(batch["x"])))
        mean = (batch["x"][:, 0] * weights).sum() / weights.sum()
        return mean + 0 * model(batch["x"]).sum(), {"twice": 2 * mean}

    trainer, x = on_points(loss=loss, microbatches=2), np.arange(16.0).reshape(4, 4)
    assert trainer.evaluate([{"x": x[:3]}, {"x": x[3:].tolist()}]) == {"loss": 6, "twice": 12}
    weighted = [
        {"x": x, "weights": np.array(w, "f")} for w in ([1, 1, 1, 0], [0] * 4, [0, 0, 0, 1])
    ]
    assert trainer.evaluate(weighted) == pytest.approx({"loss": 6, "twice": 12})
    assert trainer.step(weighted[0])["twice"] == pytest.approx(8)


def test_each_step_has_its_own_key_and_a_saved_state_goes_on_alike():
    def loss(model, batch, key):
        return squares(model, batch), {"noise": -1.0 if key is None else jax.random.uniform(key)}

    unbroken, other = on_points(loss=loss), on_points(loss=loss, seed=1)
    first = [float(x.step(POINTS[0])["noise"]) for x in (unbroken, unbroken, other)]
    assert len(set(first)) == 3 and unbroken.evaluate(POINTS)["noise"] == pytest.approx(-1)
    other.state = jax.device_get(unbroken.state)
    assert other.fit(POINTS) == unbroken.fit(POINTS) and other.steps == 7
    with pytest.raises(UserError, match="the state differs in model/"):
        other.state = on_points(policy="bf16").state


def test_callbacks_come_in_order_see_each_others_metrics_and_may_stop():
    seen = []

    class Watcher(contextlib.AbstractContextManager):
        def __call__(self, trainer, metrics):
            seen.append((metrics["step"], "eval_loss" in metrics))
            if metrics["step"] == 4:
                trainer.stop()

        def __exit__(self, *_):
            seen.append("closed")

    trainer, batches = on_points(), iter(POINTS)
    last = trainer.fit(batches, [Evaluation(iter(POINTS), every=2), Watcher()])
    assert seen == [(1, False), (2, True), (3, False), (4, True), "closed"]
    assert last["eval_loss"] == trainer.evaluate(POINTS)["loss"] and json.dumps(last)
    assert trainer.fit(batches)["step"] == 5


def test_dropout_and_batch_norm_train_only_in_a_step_and_never_in_a_side_model():
    def loss(model, batch, key, teacher):
        return squares(model, batch), {"teacher": squares(teacher, batch)}

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(Net(), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    options = {"policy": "fp32", "loss": loss, "side_models": {"teacher": model}}
    trainer = zoo.Trainer(model, optax.sgd(0), **options)
    first, evaluated = trainer.fit(POINTS[:1]), trainer.evaluate(POINTS[:1])
    second = trainer.fit(POINTS[:1])
    assert first["loss"] != second["loss"] and model.layers[2].deterministic is False
    model.eval()
    assert first["teacher"] == pytest.approx(float(squares(model, POINTS[0])), rel=1e-5)
    # A step has moved the running statistics by 1%.
    assert evaluated["loss"] == pytest.approx(first["teacher"], rel=0.02)


def test_ctrl_c_during_a_step_keeps_that_steps_state(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    trainer, call = on_points(), Step.__call__

    def interrupted(*inputs):
        results = call(*inputs)
        signal.raise_signal(signal.SIGINT)
        return results

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Step, "__call__", interrupted)
        trainer.fit(POINTS)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert trainer.fit(POINTS[1:]) == on_points().fit(POINTS)


def test_a_batch_may_be_a_user_dict_and_the_loss_may_add_variables():
    def loss(model, batch, key):
        model.seen = nnx.Intermediate(batch["x"])
        return squares(model, batch)

    assert on_points(loss=loss).fit(map(collections.UserDict, POINTS)) == on_points().fit(POINTS)


def test_a_models_own_annotation_may_name_an_axis_of_the_mesh():
    model, mesh = Net(), jax.sharding.Mesh(jax.devices(), ("tensor",))
    kernel = np.asarray(model.dense.kernel[...])
    with jax.set_mesh(mesh):
        model.dense.kernel = nnx.Param(jnp.copy(kernel), out_sharding=("tensor", None))
    trainer = zoo.Trainer(model, optax.adam(0.05), policy="fp32", loss=squares, mesh=mesh)
    assert trainer.fit(POINTS) == pytest.approx(on_points().fit(POINTS), rel=1e-5)
    assert trainer.model.dense.kernel[...].addressable_shards[0].data.shape == (2, 2)
    assert model.dense.kernel.get_metadata("eager_sharding")


@pytest.mark.parametrize("policy", ["collage_scalify", "collage_qlora"])
def test_a_model_may_come_with_scaled_or_quantized_weights(policy):
    model, bias = nnx.Linear(64, 64, rngs=nnx.Rngs(0)), nnx.PathContains("bias")
    model, _ = policies.get(policy).prepare(model, optax.sgd(0), wrt=bias)
    batch = {"x": np.ones((2, 64), "f"), "y": np.ones((2, 64), "f")}
    with pytest.warns(UserWarning, match="already"):
        trainer = zoo.Trainer(model, optax.sgd(0.1), policy="fp32", loss=squares)
    last = trainer.fit([batch])
    assert last["loss"] == pytest.approx(float(squares(model, batch)), rel=0.02)
    assert trainer.evaluate([batch])["loss"] < 0.9 * last["loss"]


def test_a_fit_that_learns_nothing_says_so():
    trainer = on_points(loss=lambda *inputs: jnp.nan * squares(*inputs))
    with pytest.raises(DivergedError, match="step 40: the loss wasn't finite, and 40 steps"):
        trainer.fit(POINTS * 20)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: on_points(loss=None), "give loss="),
        (lambda: on_points(mesh={"model": 2}), "unknown mesh axis 'model'"),
        (lambda: on_points(mesh={"fsdp": 3}), "doesn't fit 2 devices"),
        (lambda: on_points(gradient_release=True, microbatches=2), "keeps no sum"),
        (lambda: on_points().fit(iter([])), "no batches to train on"),
        (lambda: on_points().evaluate([]), "no batches to evaluate"),
        (lambda: on_points().step({"x": ["a", "b"]}), r"batch\['x'\].* isn't an array of numbers"),
        (lambda: on_points(loss=lambda m, b, _: m(b["x"])).step(POINTS[0]), "must be one number"),
        (lambda: on_points().export("nowhere"), "only the zoo's models"),
    ],
)
def test_a_mistake_is_named(use, message):
    with pytest.raises(UserError, match=message):
        use()


@pytest.fixture
def published(tmp_path):
    write_tokenizer(tmp_path / "llama", ["</s>", *(f"w{n}" for n in range(1, 32))])
    (tmp_path / "llama/generation_config.json").write_text('{"eos_token_id": [2, 5]}')
    return shutil.copytree(LLAMA, tmp_path / "llama", dirs_exist_ok=True)


CASES = {
    "collage_plus": {},
    "collage_6byte": {"mesh": {"fsdp": 2}, "gradient_release": True, "edq": True},
    "mixed_fp16": {"mesh": {"tensor": 2}, "microbatches": 2},
    "collage_qlora": {"wrt": nnx.All(nnx.Param, nnx.PathContains("mlp"))},
}


@pytest.mark.parametrize("policy", mostly_slow(CASES, "collage_plus"))
def test_a_model_is_loaded_trained_and_exported(policy, published, tmp_path):
    model = zoo.from_pretrained(published)
    trainer = zoo.Trainer(model, optax.adamw(1e-2), policy=policy, loss=next_token, **CASES[policy])
    before = trainer.evaluate([TOKENS])
    last = trainer.fit([TOKENS] * 40)
    after = trainer.evaluate([TOKENS])
    assert after["loss"] < before["loss"] - 1 and after["accuracy"] > before["accuracy"]
    assert ("edq_ratio" in last) == ("edq" in CASES[policy])

    for dtype in ("float32", "bfloat16"):
        trainer.export(tmp_path / dtype, dtype=dtype)
        loss, _ = next_token(zoo.from_pretrained(tmp_path / dtype), TOKENS, None)
        assert loss == pytest.approx(after["loss"], abs=0.1)
    assert zoo.pretrained.tokenizer(f"{tmp_path}/float32").encode("w7").tolist() == [7]
    assert json.loads((tmp_path / "float32/generation_config.json").read_text()) == {
        "eos_token_id": [2, 5]
    }
    with pytest.raises(UserError, match="already exists"):
        trainer.export(tmp_path / "float32")


def test_an_export_has_the_low_words_even_if_the_first_folder_is_gone(published, tmp_path):
    model = zoo.from_pretrained(published)
    trainer = zoo.Trainer(model, optax.sgd(0.1))
    shutil.move(published, tmp_path / "moved")
    with pytest.raises(UserError, match="give tokenizer="):
        trainer.export(tmp_path / "out")
    trainer.export(tmp_path / "out", tokenizer=f"{tmp_path}/moved")
    found, given = (flat(nnx.state(x)) for x in (zoo.from_pretrained(tmp_path / "out"), model))
    np.testing.assert_allclose(found, given, rtol=2**-16)


@pytest.mark.slow
def test_weights_and_biases_gets_each_step_offline(tmp_path, monkeypatch):
    for key in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{key}", str(tmp_path))
    for key, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{key}", value)
    # The machine's statistics might ask a cloud's metadata server, even offline.
    for key in ("_DISABLE_STATS", "_DISABLE_META", "_DISABLE_MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_X{key}", "true")
    losses = []
    callbacks = [WeightsAndBiases(project="first"), lambda _, x: losses.append(float(x["loss"]))]
    on_points().fit(POINTS, callbacks)
    flags = runs.flags(tmp_path / "run", runs.write_text(tmp_path / "a.txt"), **runs.CHEAPEST)
    assert runs.main(["train", *flags, "--wandb=second"]) == 0

    logs = [path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    ours, commands = sorted(logs, key=lambda log: b"eval_loss" in log)
    assert all(repr(loss).encode() in ours for loss in losses)
    assert repr(runs.records(tmp_path / "run")[-1]["eval_loss"]).encode() in commands
