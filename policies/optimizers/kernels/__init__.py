"""What runs one parameter's update: XLA's own operations, or one pass of a Pallas kernel."""

import warnings
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding

from policies.errors import KernelWarning, PolicyError, check_choice
from policies.optimizers.kernels import check, cpu, pallas, xla
from policies.optimizers.parameter import Parameter
from policies.tracing import PyTree, paths
from policies.tracing.target import Target

NAMES = ("auto", "xla", "pallas")


class Update(NamedTuple):
    """Which kernel updates one parameter: an entry of `Report.updates`.

    Attributes:
      path: the parameter's path.
      kernel: "pallas" or "xla".
      reason: why the kernel isn't Pallas; empty if it is.
    """

    path: str
    kernel: str
    reason: str = ""


class Kernels:
    """Chooses a kernel for each parameter, as its update is traced.

    Attributes:
      name: one of `NAMES`.
      shardings: the user's, by parameter name. A trace on a mesh of Auto axes doesn't show them.
      seen: the shardings of the parameters that `init` was last called on.
    """

    def __init__(self, name: str, shardings: PyTree = None) -> None:
        check_choice("kernel", name, NAMES)
        self.name, self.shardings = name, paths.by_name(paths.unbox(shardings))
        self.seen: dict[str, NamedSharding] = {}
        for path, sharding in self.shardings.items():
            if not isinstance(sharding, NamedSharding):
                raise PolicyError(f"shardings has {sharding!r} at {path!r}; give a NamedSharding")

    def start(self, parameter: Parameter, layer: jax.Array | None) -> xla.Started:
        target = self.target(parameter)
        parameter = parameter.replace(name="")  # Equal parameters can then share one trace.
        if not self._why_not_pallas(parameter, target):
            return pallas.start(parameter, layer, target)
        if target.platform == "cpu" and layer is None and cpu.is_faster(parameter):
            return cpu.start(parameter)
        fold = target.fuses_no_reshape and not pallas.why_unsupported(parameter, target)
        return xla.start(parameter, layer, target.platform, fold)

    def describe(self, parameter: Parameter) -> Update:
        reason = self._why_not_pallas(parameter, self.target(parameter))
        return Update(parameter.name, "xla" if reason else "pallas", reason or "")

    def target(self, parameter: Parameter) -> Target:
        word, name = parameter.tensors[0].word, parameter.name
        return Target.for_array(word, self.shardings.get(name), self.seen.get(name))

    def _why_not_pallas(self, parameter: Parameter, target: Target) -> str | None:
        if self.name == "xla":
            return "it was asked for"
        if reason := pallas.why_unsupported(parameter, target):
            return reason
        if self.name == "pallas":
            if target.missing:
                raise PolicyError(f"kernel='pallas' needs {target.missing}; use 'auto'")
            return None
        if target.missing:
            return f"the kernel needs {target.missing}"
        if target.is_interpreted:
            return "this chip has no kernel"
        if target.may_be_split:
            return pallas.UNKNOWN_SHARDING
        if target.device is None:
            return "there is no device to check the kernel on"
        if not isinstance(parameter.grad, jax.core.Tracer):
            return "outside jit, the kernel would be compiled at every step"
        if fault := check.disagreement(parameter, target):
            reason = f"the kernel was checked on {target.device.device_kind}, and {fault}"
            warnings.warn(f"{reason}; using the XLA path", KernelWarning, stacklevel=1)
            return reason
        return None
