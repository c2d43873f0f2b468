"""A policy inside Tunix's trainers, as docs/recipes.md has it. `make test-tunix` installs Tunix.

No trainer is given `metrics_logging_options`, so Tunix keeps its metrics in memory and sends none.
"""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree

import policies
from tests.test_docs import BLOCK, ROOT

tunix = pytest.importorskip("tunix")
llama = pytest.importorskip("tunix.models.llama3.model")
dpo = pytest.importorskip("tunix.sft.dpo.dpo_trainer")

POLICY = policies.get("collage_plus")
RATE, STEPS = 1e-6, 4  # bfloat16 alone would lose such a step on any weight above 5e-4.


def flat(weights):
    return np.asarray(ravel_pytree(jax.tree.map(lambda x: x.astype("float32"), weights))[0])


def weights_of(trainer):
    return flat(policies.full_precision(trainer.model, trainer.optimizer))


def logged(trainer, name):
    return trainer.metrics_logger.get_metric_history(trainer.metrics_prefix, name, "train")


def published_llama():
    sizes = {"vocab_size": 16, "embed_dim": 16, "hidden_dim": 32, "num_layers": 1}
    heads = {"num_heads": 2, "num_kv_heads": 1, "head_dim": 8}
    config = llama.ModelConfig(**sizes, **heads, rope_theta=10_000, norm_eps=1e-5)
    model, rng = llama.Llama3(config, rngs=nnx.Rngs(0)), np.random.default_rng(0)

    def drawn(like):
        values = (like.ndim == 1) + rng.normal(0, 0.2, like.shape)
        return jnp.asarray(values.astype(jnp.bfloat16).astype(np.float32))

    nnx.update(model, jax.tree.map(drawn, nnx.state(model, nnx.Param)))
    return model


def adam(rate=RATE):
    return optax.inject_hyperparams(optax.adam)(learning_rate=rate)


def test_the_recipe_logs_its_rate_and_learns_what_float32_does():
    start, *blocks = BLOCK.findall((ROOT / "docs/recipes.md").read_text())
    (recipe,), names = [block for block in blocks if "import tunix" in block], {}
    exec(start, names)
    names["tx"] = adam(optax.linear_schedule(RATE, 0, 20))
    exec(recipe, names)
    # Tunix logs a step once the next has been taken, and so with the next one's rate.
    np.testing.assert_allclose(names["rates"][:-1], RATE * (1 - np.arange(1, 10) / 20), rtol=1e-5)

    first = flat(nnx.state(POLICY.apply(names["make"]())))
    wide = tunix.PeftTrainer(names["make"](), names["tx"], names["trainer"].config)
    wide.with_loss_fn(names["loss_fn"]).train([{"x": names["x"]}] * 10)
    expected = flat(nnx.state(wide.model)) - flat(nnx.state(names["make"]()))
    np.testing.assert_allclose(flat(names["weights"]) - first, expected, rtol=0.05)


def test_dpo_starts_at_its_reference_and_keeps_its_updates():
    ids = np.random.default_rng(0).integers(3, 16, (3, 4, 4))
    batch = dpo.TrainingInput(*(x for each in ids for x in (each, np.ones_like(each))))
    config = tunix.DPOTrainingConfig(eval_every_n_steps=100, gradient_accumulation_steps=2)
    model, prepared = POLICY.prepare(published_llama(), adam())
    trainer = tunix.DPOTrainer(model, POLICY.apply(published_llama()), prepared.tx, config)
    first = weights_of(trainer)
    trainer.train([batch] * 2 * STEPS)
    assert logged(trainer, "loss")[0] == pytest.approx(np.log(2), abs=1e-3)
    np.testing.assert_allclose(logged(trainer, "learning_rate"), [RATE] * STEPS)
    # On one batch the gradient hardly changes, so Adam moves a weight by its rate in each step.
    assert np.abs(weights_of(trainer) - first).mean() == pytest.approx(STEPS * RATE, rel=0.1)
    published = flat(nnx.state(published_llama()))
    assert (flat(nnx.state(trainer.model)) != published).any(), "dither lets the model see it"


def test_grpo_logs_its_rate_and_keeps_its_updates():
    tokenizer = types.SimpleNamespace(
        encode=lambda text, **_: [int(word) for word in text.split()],
        decode=lambda ids, **_: " ".join(map(str, ids)),
        pad_id=lambda: 0,
        bos_id=lambda: 1,
        eos_id=lambda: 2,
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(-1, 1), ("fsdp", "tp"))
    model = published_llama()
    nnx.update(model, jax.device_put(nnx.state(model), jax.NamedSharding(mesh, jax.P())))
    actor, prepared = POLICY.prepare(model, adam())
    config = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys(tunix.Role, mesh),
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=prepared.tx, eval_every_n_steps=100, max_steps=STEPS
        ),
        rollout_config=tunix.RolloutConfig(
            max_tokens_to_generate=4, max_prompt_length=4, kv_cache_size=16
        ),
    )
    cluster = tunix.RLCluster(
        actor=actor, reference=POLICY.apply(model), tokenizer=tokenizer, cluster_config=config
    )

    def reward(prompts, completions, **_):
        return [sum(map(int, text.split())) for text in completions]

    trainer = cluster.actor_trainer
    first = weights_of(trainer)
    learner = tunix.GRPOLearner(cluster, tunix.GRPOConfig(num_generations=4), reward)
    learner.train([{"prompts": np.array(["3 4", "5 6"])}] * STEPS)
    np.testing.assert_allclose(logged(trainer, "learning_rate"), [RATE] * STEPS)
    # Adam moves a weight by about its rate in each step, though not always the same way.
    assert RATE < np.abs(weights_of(trainer) - first).mean() < STEPS * RATE
