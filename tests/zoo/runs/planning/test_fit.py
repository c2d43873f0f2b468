"""`plan --fit`: its search against trying everything, and the command on the CPU's compiler."""

import dataclasses
import json
import shlex

import jax
import pytest

from zoo import config
from zoo.commands import main
from zoo.errors import UserError
from zoo.runs.planning import candidates, descriptions, fit, plan
from zoo.runs.planning.topology import GIB, Topology

SMALL = {"policy": "collage_plus", "model.layers": "1", "log_edq": "false", "batch_size": "2"}
SMALL |= {"optimizer.name": "sgd", "model.width": "32", "model.attention": "plain"}
FLAGS = ["--config=llama_collage", *(f"--config.{key}={value}" for key, value in SMALL.items())]


@pytest.fixture(scope="module")
def ordered():
    """The candidates for `gpt_1b3` at a batch of 8, on one chip."""
    run = config.resolve("gpt_1b3", {"batch_size": "8"})
    run = dataclasses.replace(run, model=run.model.completed(256, run.seq_len))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(descriptions, "plugins", lambda *_: [])
        chip, names = Topology.parse("h100:1"), ("collage_plus", "collage_5byte")
        trainers = [plan.trainer_on(run.variant(name), chip) for name in names]
    ranked = enumerate(map(candidates.ranked, trainers))
    return [dataclasses.replace(each, rank=rank) for rank, found in ranked for each in found]


def search(ordered, limit, host_limit=None, refuses=lambda _: False):
    """The search's choice, the first candidate that fits, and how many were compiled."""
    by_run, compiled = {id(each.run): each for each in ordered}, []

    def peak(each):  # the estimate, a fixed part, and a part that grows with the microbatch
        streams = {"none": 300, "matmuls": 120, "full": 60}[each.run.model.remat]
        return each.device_bytes + GIB // 2 + streams * each.stream_bytes

    def compile_(run):
        if refuses(run):
            raise UserError("no effect")
        compiled.append(each := by_run[id(run)])
        sizes = {"peak_bytes_per_device": peak(each), "host_bytes_per_device": each.host_bytes}
        return plan.Plan("", "", 1, {}, 0, 0, 0, {}, limit, fits=peak(each) <= limit, **sizes)

    allowed = [each for each in ordered if host_limit is None or each.host_bytes <= host_limit]
    best = next((each for each in allowed if peak(each) <= limit and not refuses(each.run)), None)
    found = fit.search(ordered, compile_, limit, host_limit, lambda _: None)
    return found.candidate, best, len(compiled)


@pytest.mark.parametrize("host_limit", [None, 0])
def test_the_search_agrees_with_trying_everything(ordered, host_limit):
    chosen = set()
    for gibs in (80, 40, 30, 24, 20, 18, 16, 14, 12, 10):
        found, best, count = search(ordered, gibs * GIB, host_limit)
        assert found is best and count <= 6 < len(ordered) / 10
        chosen.add(fit.describe(found.run))
    assert len(chosen) >= 6


def test_it_gives_up_speed_before_precision(ordered):
    def settings(gibs, host_limit=None):
        run = search(ordered, gibs * GIB, host_limit)[0].run
        return run.policy.name, run.offload

    plenty = search(ordered, 200 * GIB)[0].run
    assert fit.describe(plenty) == (
        "policy=collage_plus microbatches=1 model.remat=none gradient_release=false offload=none"
    )
    assert settings(12) == ("collage_plus", "optimizer")
    assert settings(12, host_limit=0) == ("collage_5byte", "none")


@pytest.mark.parametrize(
    "refuses",
    [
        lambda run: run.offload != "none",
        lambda run: run.gradient_release and run.policy.name == "collage_plus",
    ],
    ids=["offload", "release_under_one_policy"],
)
def test_a_refused_setting_rules_out_nothing_else(ordered, refuses):
    found, best, _ = search(ordered, 10 * GIB, refuses=refuses)
    assert found is best


def test_the_last_trial_goes_to_the_smallest_that_is_not_refused(ordered, monkeypatch):
    monkeypatch.setattr(fit, "MOST_COMPILED", 1)
    found, _, count = search(ordered, 20 * GIB, refuses=lambda run: run.gradient_release)
    assert count == 1 and not found.run.gradient_release


def test_when_nothing_fits_it_says_how_much_is_needed(ordered):
    with pytest.raises(UserError, match=r"nothing fits in the 1.00 GiB.* at least [23]\.\d\d GiB"):
        search(ordered, GIB)


@pytest.fixture
def on_a_cpu(monkeypatch):
    """The CPU's compiler stands in for a GPU's."""
    monkeypatch.setattr(descriptions, "plugins", lambda *_: ["there"])
    monkeypatch.setattr(Topology, "devices", lambda _: jax.devices())


@pytest.mark.usefixtures("on_a_cpu")
def test_the_printed_command_has_the_settings_that_were_compiled(capsys):
    flags = [*FLAGS, "--config.data.source=a text.txt", "--config.offload=both"]
    variant = {"freeze": ["embed", "final_norm"], "gradient_release": True}
    flags += ["--config.microbatches=2", f"--config.variants={json.dumps({'v': variant})}"]
    flags += ["--policies=v"]
    assert main(["plan", *flags, "--topology=t4:2", "--fit", "--memory=24GiB"]) == 0
    said = capsys.readouterr()
    assert (
        said.err.count("Compiling") == 1
        and "a run has 21.17 GiB" in said.out
        and "in float16" in said.out
    )
    command = shlex.split(said.out.splitlines()[-1])
    assert "--config.policy=collage_plus" in command  # Training picks float16 by itself.
    assert command[:4] == ["python", "-m", "zoo", "train"]
    keys = dict(flag.removeprefix("--config.").split("=") for flag in command[5:])
    run = config.resolve(command[4].removeprefix("--config="), keys)
    assert f"Compiling {fit.describe(run)}\n" in said.err
    assert (run.offload, run.data.source, run.model.width) == ("none", "a text.txt", 32)
    assert run.freeze == ("embed", "final_norm")


def test_plan_counts_the_offloaded_state_without_a_compiler(capsys, monkeypatch):
    monkeypatch.setattr(descriptions, "plugins", lambda *_: [])
    assert main(["plan", *FLAGS, "--topology=h100:1", "--json", "--config.offload=optimizer"]) == 0
    found = json.loads(capsys.readouterr().out)
    roles = found["bytes_per_device_by_role"]
    assert found["host_bytes_per_device"] == roles["low_words"] + roles["first_moment"]
    assert found["transfer_bytes_per_step"] == 2 * found["host_bytes_per_device"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fit"], "needs the cuda extra"),
        (["--fit", "--memory=24"], "such as 24GiB"),
        (["--memory=-1GiB"], "such as 24GiB"),
        (["--memory=0GiB"], "more than 0"),
        (["--fit", "--host_memory=lots"], "--host_memory=lots must be a size"),
        (["--host_memory=0"], "add --fit"),
    ],
)
def test_bad_input_gets_one_line(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(descriptions, "plugins", lambda *_: [])
    assert main(["plan", *FLAGS, "--topology=h100:1", *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
