"""The policies that `plan --fit` goes down when nothing fits under a run's own."""

import contextlib
from collections.abc import Iterator, Mapping

import jax
import optax

import policies
from zoo.config import Run

# In both lists, each entry holds fewer bytes than the one before.
_STORAGE = ("collage_plus", "collage_8bit", "collage_6byte", "collage_5byte")
_FROZEN = (None, "bfloat16", "int8", "nf4")


def narrower(run: Run) -> list[policies.Policy]:
    """Ever narrower policies. Each changes the one before, so recipes and overrides are kept."""
    found = [run.policy]
    for changes in _steps(run):
        with contextlib.suppress(policies.PolicyError):  # Scalify refuses int8 weights, for one.
            found.append(found[-1].replace(**changes))
    return found[1:]


def label(policy: policies.Policy) -> str:
    """A short name for people: the nearest preset and what differs, as `bf16(frozen=int8)`."""

    def differences(name: str) -> dict[str, object]:
        preset = vars(policies.get(name))
        return {key: value for key, value in vars(policy).items() if value != preset[key]}

    def distance(name: str) -> tuple[bool, int]:
        return policies.get(name).formats != policy.formats, len(differences(name))

    name = min(policies.names(), key=distance)
    fields = ", ".join(f"{key}={_short(value)}" for key, value in differences(name).items())
    return f"{name}({fields})" if fields else name


def _short(value: object) -> object:
    if isinstance(value, policies.Fp8):
        return value.scaling
    return "..." if isinstance(value, tuple | policies.Formats) else value


def _steps(run: Run) -> Iterator[Mapping[str, object]]:
    own = run.policy
    if own.compute_dtype == "float32":
        yield {"compute_dtype": "bfloat16"}
    if not run.lora.rank:  # Adapters are so small that narrowing their state would gain nothing.
        # The narrower formats use bfloat16, so they drop the scaling that float16 needed.
        unscaled = {"compute_dtype": "bfloat16", "scaling": "none", "gradient_dtype": None}
        fp8 = None if own.fp8 and own.fp8.kind.propagates else own.fp8
        held = _bytes(own)
        for preset in map(policies.get, _STORAGE):
            if _bytes(preset) < held:
                keys = ("param_dtype", "optimizer", "accumulation_dtype")
                yield {key: getattr(preset, key) for key in keys} | unscaled | {"fp8": fp8}
    if run.freezes and own.frozen in _FROZEN:
        formats = _FROZEN[_FROZEN.index(own.frozen) + 1 :]
        # A served file keeps the error of the frozen weights, which is large in NF4.
        yield from ({"frozen": name} for name in formats if not (own.serves and name == "nf4"))
    if own.saved_activations is None:
        yield {"saved_activations": "float8"}


def _bytes(policy: policies.Policy) -> float:
    """The bytes that one parameter of a matrix takes under Adam."""
    policy = policy.replace(overrides=())
    weights = {"kernel": jax.ShapeDtypeStruct((4096, 4096), "float32")}
    state = jax.eval_shape(policy.wrap(optax.adam(1e-3), kernel="xla").init, weights)
    return policies.memory(jax.eval_shape(policy.cast, weights), state).bytes_per_parameter
