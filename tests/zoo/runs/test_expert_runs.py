"""A run of a model with experts, on meshes."""

import json

import pytest

from tests.zoo import runs
from zoo.commands import main

KEYS = runs.CHEAPEST | {"model__family": "qwen3_moe", "model__experts": 4, "mesh__data": 1}
KEYS |= {"model__balance_loss": 0, "model__expert_width": 16, "model__remat": "full"}


@pytest.mark.slow
def test_a_run_shows_its_load_and_resumes_on_another_mesh(tmp_path, capsys):
    run, text = tmp_path / "run", runs.write_text(tmp_path / "a.txt")
    assert runs.train(run, text, **KEYS, steps=2, mesh__expert=2, sample_tokens=3) == 0
    out, before = capsys.readouterr().out, runs.records(run)[-1]
    idle = 3 * (4 - 2) * 32 * 16
    total = runs.restored(run).memory.parameters
    assert "mesh data=1 x fsdp=1 x expert=2 x tensor=1" in out
    assert f"{total:,} parameters ({total - idle:,} active)" in out
    assert f"busiest expert {before['expert_load']:.1f}x" in out
    assert 1 < before["expert_load"] <= 2 and before["balance_loss"] == 0

    assert main(["evaluate", f"--model={run}", "--json", "--batches=2"]) == 0
    alone = json.loads(capsys.readouterr().out)
    assert alone["loss"] == pytest.approx(before["eval_loss"], abs=1e-5)

    assert runs.train(run, text, **KEYS | {"model__balance_loss": 0.1}, mesh__fsdp=2) == 0
    after = runs.records(run)[-1]
    assert after["step"] == 4 and after["eval_loss"] < before["eval_loss"]
    assert after["balance_loss"] == pytest.approx(0.1 * 2, rel=0.3)  # An even load gives 2.
