"""A trace of some steps, for XProf, TensorBoard or Perfetto."""

import contextlib

import jax
from etils import epath

from zoo.checkpoints import workdir
from zoo.checkpoints.state import State


class Profiler:
    """Traces those of `steps` that this run takes, into `root/plugins/profile/`."""

    def __init__(self, root: epath.Path, steps: range) -> None:
        self._root, self._steps = root, steps
        self._trace: contextlib.ExitStack | None = None

    def before(self, step: int, state: State) -> None:
        if (step in self._steps) == (self._trace is not None):
            return
        jax.block_until_ready(state)
        if self._trace is not None:
            self.close()
            return
        self._trace = contextlib.ExitStack()
        folder = self._trace.enter_context(workdir.staged(self._root))
        self._trace.enter_context(jax.profiler.trace(folder))

    def close(self) -> None:
        trace, self._trace = self._trace, None
        if trace is not None:
            trace.close()
