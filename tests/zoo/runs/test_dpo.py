"""DPO runs: their reference, through resumes and kills, and `evaluate` on them."""

import json
import math
import shutil

import pytest

from tests.helpers import bits
from tests.zoo.runs import CHEAPEST, final_state, records, train, write_text
from zoo.commands import main
from zoo.runs import reference
from zoo.runs.scores import Scores
from zoo.training.scoring import Scorer

LN_2 = pytest.approx(math.log(2), abs=1e-6)
KEYS = CHEAPEST | {"seq_len": 96, "batch_size": 2, "model__dropout": 0.1, "model__max_length": 96}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A tiny model, pairs, and a DPO run of 4 steps."""
    folder = tmp_path_factory.mktemp("dpo")
    pairs = ({"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(200))
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    assert train(folder / "sft", write_text(folder / "text.txt"), **KEYS | {"steps": 1}) == 0
    assert dpo(folder / "run", folder) == 0
    return folder


def dpo(workdir, files, **changes):
    keys = KEYS | {"data__task": "preference", "init_from": files / "sft", "checkpoint__keep": 2}
    return train(workdir, files / "pairs.jsonl", **keys | changes)


def evaluated(capsys, *flags):
    capsys.readouterr()
    assert main(["evaluate", "--json", "--batches=2", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def scores_of(workdir):
    return Scores.read(workdir / reference.FILE)


def test_a_run_starts_at_ln_2_learns_and_scores_only_what_it_sees(files):
    start, first, second, _, last = records(files / "run")
    assert second["loss"] == LN_2  # The warm-up's first rate is 0, and this reference is stored.
    assert start["eval_loss"] == LN_2 and first["loss"] == LN_2 and start["eval_accuracy"] == 0.5
    assert last["eval_accuracy"] == last["accuracy"] == 1 and "perplexity" not in last
    assert last["margin"] == pytest.approx(last["chosen_reward"] - last["rejected_reward"])
    assert len(scores_of(files / "run").rows) <= 4 * 2 + 2 * 2 + 2  # trained, held out and probed


def test_a_resume_keeps_the_first_reference_even_without_its_file(files, tmp_path):
    run = shutil.copytree(files / "run", tmp_path / "run")
    shutil.rmtree(run / "checkpoints/4")
    content = bytearray((run / reference.FILE).read_bytes())
    content[content.index(b"PK\x01\x02") + 10] ^= 1  # Its index now names another compression.
    (run / reference.FILE).write_bytes(content)
    assert dpo(run, files, init_from=run) == 0
    assert bits(final_state(run)) == bits(final_state(files / "run"))


@pytest.mark.slow
def test_a_resume_refuses_another_reference_and_needs_none_that_it_has_scored(
    files, tmp_path, capsys
):
    start, run = shutil.copytree(files / "sft", tmp_path / "sft"), tmp_path / "run"
    assert dpo(run, files, init_from=start) == 0
    assert train(start, files / "text.txt", **KEYS | {"steps": 2}) == 0
    margin = evaluated(capsys, f"--model={run}")["margin"]  # from the earlier checkpoint of `start`
    assert margin == pytest.approx(records(run)[-1]["eval_margin"], rel=1e-4)
    shutil.rmtree(start / "checkpoints/1")
    assert main(["evaluate", f"--model={run}"]) == 1
    assert "is gone or has changed" in capsys.readouterr().err
    shutil.rmtree(run / "checkpoints/4")
    assert dpo(run, files, init_from=start) == 0
    assert bits(final_state(run)) == bits(final_state(files / "run"))
    assert dpo(run, files, init_from=start, steps=6) == 1
    assert "is gone or has changed" in capsys.readouterr().err
    assert dpo(run, files, init_from=start, steps=6, dpo__beta=0.2) == 1
    assert "dpo.beta=0.1" in capsys.readouterr().err


@pytest.mark.slow
def test_scoring_goes_on_after_a_kill(files, tmp_path, monkeypatch):
    calls, score = [], Scorer.__call__

    def killed_once(*args, **kwargs):
        calls.append(None)
        if len(calls) == 3:
            raise SystemExit(1)
        return score(*args, **kwargs)

    monkeypatch.setattr(reference, "_FEWEST", 2)
    monkeypatch.setattr(Scorer, "__call__", killed_once)
    with pytest.raises(SystemExit):
        dpo(tmp_path, files)
    assert len(scores_of(tmp_path).rows) == 4
    assert dpo(tmp_path, files) == 0
    assert len(calls) == 1 + 4 + 1 + 2  # the killed call, and each batch once
    assert bits(final_state(tmp_path)) == bits(final_state(files / "run"))


@pytest.mark.slow
def test_under_qlora_the_reference_is_the_quantized_model(files, tmp_path):
    keys = {"policy": "collage_qlora", "lora__rank": 2, "lora__tokens": "", "steps": 2}
    assert dpo(tmp_path, files, **keys) == 0
    start, _, second = records(tmp_path)
    assert start["eval_loss"] == LN_2 and second["loss"] == LN_2 and second["eval_margin"] > 0.001


def test_evaluate_gives_the_logs_margin_for_an_export(files, tmp_path, capsys):
    assert main(["export", f"--model={files / 'run'}", f"--output={tmp_path / 'out'}"]) == 0
    assert "A cast can undo" in capsys.readouterr().out
    flags = [f"--model={tmp_path / 'out'}", f"--config.data.source={files / 'pairs.jsonl'}"]
    flags += ["--part=held_out", "--config.seq_len=96", "--tokenizer=bytes"]
    exported = evaluated(capsys, *flags, f"--reference={files / 'sft'}")
    assert exported["margin"] == pytest.approx(records(files / "run")[-1]["eval_margin"], rel=1e-4)
    assert main(["evaluate", *flags, "--config.data.task=preference"]) == 1
    assert "--reference" in capsys.readouterr().err


@pytest.mark.slow
def test_a_rounded_export_is_measured_against_a_reference_that_is_rounded_alike(
    files, tmp_path, capsys
):
    model = f"--model={files / 'run'}"
    assert main(["export", model, f"--output={tmp_path}", "--quantize=fp8"]) == 0
    said = capsys.readouterr().out
    assert f"{evaluated(capsys, model, '--serving=fp8')['loss']:.4f} after" in said
