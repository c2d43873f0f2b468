"""Runs one command for each line of its input, which spares the tests a process for each."""

import contextlib
import io
import json
import subprocess
import sys
import threading

from tests.zoo.runs import ROOT
from zoo.commands import main

_MARK = "result: "


class Process:
    def __init__(self, environment):
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=environment,
        )
        self._watchdog = threading.Timer(300, self.process.kill)  # a deadlock must fail, not hang
        self._watchdog.start()

    def start(self, *argv):
        print(json.dumps(argv), file=self.process.stdin, flush=True)

    def result(self):
        """The exit status, and all that the command printed."""
        line = next(line for line in self.process.stdout if line.startswith(_MARK))
        return json.loads(line.removeprefix(_MARK))

    def run(self, *argv):
        self.start(*argv)
        return self.result()

    def close(self):
        self._watchdog.cancel()
        self.process.kill()
        self.process.communicate()


if __name__ == "__main__":
    for line in sys.stdin:
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
            status = main(json.loads(line))
        print(f"\n{_MARK}{json.dumps([status, out.getvalue()])}", flush=True)
