"""`--help`, and the messages for odd configs."""

import re

import pytest

import policies
from tests.zoo import runs
from zoo import config
from zoo.checkpoints import store, workdir
from zoo.commands import COMMANDS, main
from zoo.config import Run, optimizers
from zoo.errors import UserError
from zoo.runs import metrics, same_run
from zoo.runtime import hub

# The second is within what Python parses, and past what it copies.
DEEP = pytest.mark.parametrize(
    "deep", ['{"a":' * n + "1" + "}" * n for n in (100_000, 700)], ids=["100000", "700"]
)


def help_of(command, capsys):
    assert main([command, "--help"]) == 0
    text = capsys.readouterr().out
    return text, dict(re.findall(r"(?m)^  --config\.(\S+?)=(.*)$", text))


def test_help_lists_every_key_as_it_is_typed_and_the_bundled_configs(capsys):
    text, keys = help_of("train", capsys)
    assert list(keys) == list(Run().by_key()) and config.override({}, keys) == Run()
    assert re.findall(r"\w+", text.partition("Bundled configs:")[2]) == config.bundled()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_names_no_module_and_no_key_that_is_refused(command, capsys):
    text, keys = help_of(command, capsys)
    assert not re.search(r"zoo\.|absl|functools|\.py:", text)
    assert ("steps" in keys) == (command in ("train", "compare", "plan", "calibrate", "preview"))
    assert ("data.source" in keys) == (command != "sample")


def test_a_config_files_key_in_the_wrong_section_gets_the_right_one():
    with pytest.raises(UserError, match=r"'model.seq_len' \(did you mean 'seq_len'"):
        Run.from_dict({"model": {"seq_len": 8}})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "ends within its warm-up, at 72% of"),
        ({"warmup_steps": 30}, "at 97% of"),
        ({"warmup_steps": 29}, None),
        ({"warmup_steps": 10, "decay_steps": 10}, "raise optimizer.decay_steps=10"),
    ],
)
def test_a_schedule_that_is_cut_short_gets_a_warning(keys, message):
    found = optimizers.schedule_warnings(optimizers.OptimizerConfig(**keys), steps=30)
    assert [message in warning for warning in found] == ([True] if message else [])


@DEEP
@pytest.mark.parametrize("key", ["policy", "variants", "steps", "file"])
def test_deep_json_in_a_config_is_one_short_line(key, deep, tmp_path, capsys):
    (tmp_path / "deep.json").write_text(f'{{"variants": {deep}}}')
    flag = f"--config={tmp_path}/deep.json" if key == "file" else f"--config.{key}={deep}"
    assert main(["train", *runs.flags(tmp_path / "run", "stdlib"), flag]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert len(line) < 2000 and not (tmp_path / "run").exists()


@DEEP
@pytest.mark.parametrize("field", ["fp8", "optimizer", "overrides", "strict", "param_dtype"])
def test_deep_json_in_a_policy_is_refused(field, deep):
    with pytest.raises(policies.PolicyError):
        policies.Policy.from_json(f'{{"{field}": {deep}}}')


@DEEP
def test_deep_json_in_a_file_counts_as_damage(deep, tmp_path):
    root = workdir.absolute(tmp_path)
    (tmp_path / "manifest").mkdir()
    for name in ("manifest/metadata", "config.json"):
        (tmp_path / name).write_text(deep)
    (tmp_path / "metrics.jsonl").write_text(f'{{"step": 0, "a": {deep}}}\n{{"step": 1}}\n')
    assert metrics.read(root) == [{"step": 1}]
    with pytest.raises(store.DamagedCheckpointError):
        store.read_manifest(root)
    with pytest.raises(UserError, match="nested over 100 deep"):
        same_run.check_unchanged(Run(), root)
    with pytest.raises(UserError, match="nested over 100 deep"):
        hub.read_json(tmp_path / "config.json")
