"""Two real processes on loopback. One test, since starting them is most of its cost."""

import contextlib
import os
import signal
import socket
import time

import pytest

from tests.zoo import runs
from tests.zoo.commands_in_turn import Process
from zoo.checkpoints import store, workdir

pytestmark = pytest.mark.slow

SHARDED = {**runs.CHEAPEST, "mesh__data": 1, "mesh__fsdp": 2, "checkpoint__keep": 0}
SHARDED["checkpoint__keep_best"] = 1


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_both(pair, *commands):
    for process, flags in zip(pair, commands, strict=True):
        process.start("train", *flags)
    return [process.result() for process in pair]


def losses(folder):
    return [record.get("loss", record.get("eval_loss")) for record in runs.records(folder)]


def test_two_hosts_stop_refuse_fall_back_and_hand_over_to_one(tmp_path, capsys):
    text, folder = runs.write_text(tmp_path / "text.txt"), tmp_path / "run"
    with contextlib.ExitStack() as stack:
        environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "1"}
        pair = [stack.enter_context(contextlib.closing(Process(environment))) for _ in range(2)]

        # A signal to the second host alone stops both, at one step.
        place = [f"--coordinator_address=127.0.0.1:{free_port()}", "--num_processes=2"]
        flags = runs.flags(folder, text, steps=10**6, **SHARDED)
        for index, process in enumerate(pair):
            process.start("train", *flags, *place, f"--process_id={index}")
        while not (folder / "checkpoints" / "2").exists():
            assert all(each.process.poll() is None for each in pair)
            time.sleep(0.01)
        pair[1].process.send_signal(signal.SIGTERM)
        (first, said), second = (process.result() for process in pair)
        *_, older, last = store.steps(workdir.absolute(folder / "checkpoints"))
        assert first == 143 and f"saved at step {last}" in said and second == [143, ""]
        assert [record["step"] for record in runs.records(folder)] == list(range(last + 1))
        assert len(list(folder.glob("events.*"))) == 1

        # Hosts that differ are both refused. They are still joined.
        flags = runs.flags(folder, text, steps=last, **SHARDED)
        other_text = runs.write_text(tmp_path / "other.txt", seed=1)
        for flag, message in [
            (f"--config.data.source={other_text}", "hosts 0 and 1 differ in the"),
            (f"--config.data.source={tmp_path}/none.txt", "on host 1, data.source="),
            ("--config.optimizer.b2=0.5", "differ in optimizer.b2: 0.99 and 0.5"),
            (f"--workdir={tmp_path}/elsewhere", "one shared --workdir"),
        ]:
            for status, out in on_both(pair, flags, [*flags, flag]):
                assert status == 1 and message in out, out

        # Damage to what only the second host reads sends both back.
        before = losses(folder)
        parts = (folder / "checkpoints" / str(last)).glob("state/ocdbt.process_1/d/*")
        max(parts, key=lambda path: path.stat().st_size).write_bytes(b"cut")
        (first, said), (second, _) = on_both(pair, flags, flags)
        assert first == second == 0 and f"Resuming from step {older}" in said, said
        assert f"{last} is damaged" in said and losses(folder) == before
        assert f"is --model={folder}/checkpoints/{last}" in said

    # One process goes on from there, with the examples that it would have had from the start.
    alone = {**runs.CHEAPEST, "steps": last + 3}
    assert runs.train(folder, text, **alone) == 0
    assert f"Resuming from step {last}" in capsys.readouterr().out
    assert runs.train(tmp_path / "alone", text, **alone) == 0
    assert losses(folder) == pytest.approx(losses(tmp_path / "alone"), abs=1e-4)
