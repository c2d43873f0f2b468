"""DPO's loss, metrics and gradient, against TRL's trainer. Needs the `reference` extra."""

import jax
import numpy as np
import pytest

from tests.helpers import relative_error
from tests.zoo.runs import ROOT, saved_weights
from tests.zoo.training.test_preference import packed
from zoo import data
from zoo.models import weights
from zoo.pretrained import origins
from zoo.tasks.preference import log_probabilities

REASON = "needs the reference extra: PyTorch, transformers and TRL"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)
trl_dpo = pytest.importorskip("benchmarks.support.trl_dpo", reason=REASON)

TINY = str(ROOT / "tests/zoo/models/reference/llama")
METRICS = {"margin": "margins", "accuracy": "accuracies"}
METRICS |= {"chosen_reward": "chosen", "rejected_reward": "rejected"}


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (data.Preference(beta=0.3), {}),
        (
            data.Preference(beta=0.3, ipo=True, sft_weight=0.5),
            {"loss_type": ["ipo", "sft"], "loss_weights": [1.0, 0.5]},
        ),
    ],
)
def test_the_loss_and_its_gradient_are_those_of_trl(task, settings, tmp_path):
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(TINY) for _ in range(2))
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "moved")
    config = origins.read(TINY).run.model
    batch = packed(2, config.vocabulary)

    pairs = trl_dpo.pairs_of([batch])
    theirs = trl_dpo.Trainer(model, reference, pairs, str(tmp_path), beta=task.beta, **settings)
    wanted = theirs.compute_loss(model.train(), theirs.data_collator(list(pairs)))
    wanted.backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(tmp_path / "gradient")

    def loss(moved, first):
        sums, _ = log_probabilities(weights.into_model(config, first), batch)
        return task.loss(weights.into_model(config, moved), batch | {"reference": sums})

    given = saved_weights(str(tmp_path / "moved")), saved_weights(TINY)
    (found, metrics), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(*given)
    assert abs(metrics["margin"]) > 0.001
    assert found == pytest.approx(wanted.item(), rel=1e-5)
    assert relative_error(gradient, saved_weights(str(tmp_path / "gradient"))) < 1e-4
    for ours, name in METRICS.items():
        logged = theirs._metrics["train"][f"rewards/{name}"]
        np.testing.assert_allclose([metrics[ours]], logged, atol=1e-5)
