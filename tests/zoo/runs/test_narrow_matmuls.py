"""Runs with 8-bit and 4-bit matmuls: the late wide forward pass, old presets, and `calibrate`."""

import json
import shlex
import shutil

import pytest

import policies
import zoo
from tests.helpers import bits
from tests.zoo import runs
from zoo.commands import main
from zoo.config import Run
from zoo.runs.setup import set_up
from zoo.training import float16

NVFP4 = policies.Policy(fp8=policies.Fp8(scaling="nvfp4", attention=False, head=False))
KEYS = runs.CHEAPEST | {"checkpoint__keep": 0, "log_every": 1}


def printed(capsys, *argv):
    capsys.readouterr()
    assert main(argv) == 0
    return capsys.readouterr()


@pytest.mark.slow
@pytest.mark.filterwarnings("always::policies.EmulationWarning")
def test_the_last_steps_have_a_wide_forward_pass_and_resume(text, tmp_path, capsys):
    keys = KEYS | {"policy": NVFP4.to_json(), "wide_forward_steps": 2}
    assert runs.train(tmp_path / "late", text, **keys) == 0
    assert capsys.readouterr().err.count("warning: NVFP4 matmuls are emulated") == 1
    assert runs.train(tmp_path / "plain", text, **keys | {"wide_forward_steps": 0}) == 0
    late, plain = ([x["loss"] for x in runs.records(tmp_path / n)[1:]] for n in ("late", "plain"))
    assert late[:2] == plain[:2] and late[2] != plain[2]

    # The run's own last evaluation was wide, and so is the command's.
    evaluate = "evaluate", f"--model={tmp_path / 'late'}", "--batches=2", "--json"
    own, wide = (json.loads(printed(capsys, *evaluate, *x).out) for x in ([], ["--policy=fp32"]))
    last = runs.records(tmp_path / "late")[-1]["eval_loss"]
    assert own["loss"] == wide["loss"] == pytest.approx(last, abs=1e-5)

    unbroken = runs.final_state(tmp_path / "late")
    shutil.rmtree(tmp_path / "late/checkpoints/4")
    assert runs.train(tmp_path / "late", text, **keys) == 0
    assert bits(runs.final_state(tmp_path / "late")) == bits(unbroken)


def test_dpo_refuses_a_wide_forward_pass():
    with pytest.raises(zoo.errors.UserError, match=r"wide_forward_steps.* DPO's reference"):
        Run().updated({"wide_forward_steps": 1, "data": {"task": "preference"}})


FIRST = {"collage_fp8": "current", "collage_int8": "int8", "collage_scalify": "propagate"}


@pytest.mark.parametrize("name", FIRST)
def test_a_run_of_an_earlier_release_keeps_its_recipe(name, text, tmp_path, monkeypatch):
    first = policies.get(name).replace(fp8=policies.Fp8(scaling=FIRST[name], attention=False))
    assert Run.from_saved({"policy": name}).policy == first
    assert Run.from_saved(Run(policy=name).to_dict()).policy == policies.get(name)
    run = zoo.config.resolve("gpt_collage", runs.overrides(text, **KEYS | {"policy": name}))
    if name == "collage_fp8":  # The manual showed a policy like this one.
        first, derived = (x.replace(overrides={"head": {"fp8": None}}) for x in (first, run.policy))
        run = run.updated({"policy": derived})
    saved = float16.version_of(first) if name == "collage_int8" else first  # That began on a T4.
    monkeypatch.setattr(zoo.runs.resume, "saved_run", lambda _: run.updated({"policy": saved}))
    trainer, dataset = set_up(run, str(tmp_path))
    assert trainer.policy == saved and "under an earlier recipe" in " ".join(dataset.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [{"policy": NVFP4.to_json()}, {"serving": "q4_0", "imitation_steps": 0}],
    ids=["fp8", "serving"],
)
def test_calibrate_prints_a_policy_that_trains(keys, trained, text, tmp_path, capsys):
    keys = KEYS | {"model__layers": 3, "init_from": trained, "steps": 1, **keys}
    config, _, *given = runs.flags(tmp_path, text, **keys)
    command = "calibrate", config, *given, "--targets=256"
    loose = json.loads(printed(capsys, *command, "--budget=9", "--json").out)
    assert not loose["policy"]["overrides"] and 0 < loose["cost"] < 0.1
    assert (
        (loose["speedup"] > 1.5) if "fp8" in keys.get("policy", "") else loose["bytes_per_weight"]
    )

    shown = printed(capsys, *command, f"--budget={loose['cost'] / 2}")
    assert "Checking the choice" in shown.err and "blocks/*/mlp/up/kernel" in shown.out
    (flag,) = shlex.split(shown.out.partition("add:")[2])
    chosen = policies.Policy.from_json(flag.removeprefix("--config.policy="))
    assert any(policies.extend.depths.DEPTH.search(each.pattern) for each in chosen.overrides)
    assert main(["train", *runs.flags(tmp_path / "run", text, **keys), flag]) == 0
    assert runs.restored(tmp_path / "run").policy == chosen
    if chosen.serves:
        assert "--config.serving=none" in printed(capsys, *command, "--budget=0").out
        assert (
            main(["export", f"--model={tmp_path / 'run'}", f"--output={tmp_path / 'a.gguf'}"]) == 0
        )


@pytest.fixture(scope="module")
def trained(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    keys = {"model__layers": 3, "steps": 60, "log_every": 60, "checkpoint__every": 0}
    assert runs.train(folder, text, **KEYS | keys) == 0
    return folder


@pytest.mark.parametrize(
    ("policy", "cause"), [("collage_plus", "sets no fp8"), ("collage_qlora", "set lora.rank")]
)
def test_calibrate_refuses_a_run_with_nothing_to_choose(policy, cause, capsys):
    assert main(["calibrate", "--config=gpt_collage", f"--config.policy={policy}"]) == 1
    assert cause in capsys.readouterr().err
