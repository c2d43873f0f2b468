"""The parts of a policy: storage formats, fp8 recipes, and overrides by path."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax.numpy as jnp

from policies import storage
from policies.errors import PolicyError, check_choice, unknown
from policies.numerics import served
from policies.registry import Registry

DTYPES = ("float32", "bfloat16", "float16")
# Fields whose None leaves tensors as they are, with their other values.
_OPTIONAL = {
    "frozen": ("bfloat16", "int8", "nf4", *served.FORMATS),
    "saved_activations": ("float8",),
}

# Formats of the weights, the first moment and the second moment; {} is the parameter dtype.
VARIANTS = {
    "plain": ("{}", "{}", "{}"),
    "fp32_moments": ("{}", "float32", "float32"),
    "light": ("{}_pair_stochastic", "bfloat16", "bfloat16_stochastic"),
    "plus": ("{}_pair_stochastic", "bfloat16", "bfloat16_pair"),
    "stochastic": ("{}_stochastic", "bfloat16_stochastic", "bfloat16_stochastic"),
    "8bit": ("{}_low8", "int8_block", "uint8_block"),
    "6byte": ("{}_low3", "int5_ratio_block", "uint8_block"),
    "5byte": ("{}_stochastic", "int4_ratio_block", "uint4_block"),
    "scaled": ("{}_scaled", "float32", "float32"),
    "scaled_state": ("{}_scaled", "float16_scaled", "float16_peak_scaled"),
    "scaled_pair": (
        "{}_pair_scaled_stochastic",
        "float16_scaled",
        "float16_peak_scaled_stochastic",
    ),
}


RECIPES = Registry[Any]("fp8 scaling", PolicyError)  # `compute.recipes` fills it

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Formats:
    """The storage format of each tensor that the optimizer updates, from `storage.names()`.

    Attributes:
      weights: the weights' format. Its high word must have the policy's `param_dtype`.
      first_moment: the format of Adam's `mu`, and of momentum.
      second_moment: the format of Adam's and RMSProp's `nu`.
    """

    weights: str
    first_moment: str
    second_moment: str

    def __post_init__(self) -> None:
        for role, name in vars(self).items():
            storage.get(name).check(role, vars(self))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fp8:
    """Matmuls on operands of 8 or 4 bits. fp8 is e4m3 for values and e5m2 for gradients.

    Under delayed scaling, matmuls are told apart by their order, so use one loss function with one
    optimizer. Only an update moves the histories. Current scaling takes over in evaluation, and
    inside a `while` loop, a `shard_map` within the loss, or your own `custom_vjp`.

    In `grouped_matmul` and `lax.ragged_dot`, each expert's kernel counts as a tensor. Convolutions
    take only the recipes that scale by tensor, and "current" stands in for "rowwise". Under the
    others they run in the compute dtype, or are refused with `strict=True`.

    A derivative that is taken inside the loss is quantized like the loss. Under a `jvp` or a second
    derivative around a policy's call, only the values are quantized. Those two are refused under
    "propagate", and around a jitted call that JAX has already traced.

    Attributes:
      scaling: where scales come from. "current": each tensor's maximum. "delayed": its maxima in
        past steps. "rowwise": each row's maximum, as a float32. "block": MXFP8, an e8m0 scale for
        each 32 elements. "propagate": Scalify. "int8": int8 operands in place of fp8, with a scale
        for each row and int32 sums. "int8_rotated": the same after a Hadamard rotation. "nvfp4":
        4-bit operands with a scale for each 16.
      granularity: for "current", a scale for each "tensor" or for each "row".
      attention: whether matmuls that read no weight are in fp8 too, such as attention's.
      head: whether the output layer is in fp8 too. It is known by a name such as `head`, `lm_head`
        or `classifier`, or as an embedding that a matmul reads.
      wide_layers: the percentage of the layers, counted from the last and rounded up, that stay in
        the compute dtype. Layers are known by the numbers in their paths, so of scanned models
        only the zoo's have any.
      history: for "delayed", how many steps' maxima are kept.
      capacity: for "delayed", how many matmuls a step may run. By default it is sized from
        `prepare`'s example, and is 1,024 without one.
    """

    scaling: str = "current"
    granularity: str = "tensor"
    attention: bool = True
    history: int = 16
    capacity: int | None = None
    head: bool = True
    wide_layers: int = 0

    def __post_init__(self) -> None:
        if self.granularity not in self.kind.granularities:
            able = [repr(n) for n, r in RECIPES.items() if self.granularity in r.granularities]
            if not able:
                raise PolicyError(unknown("fp8 granularity", self.granularity, ("tensor", "row")))
            raise PolicyError(
                f"granularity={self.granularity!r} needs scaling={' or '.join(able)}, "
                f"not {self.scaling!r}"
            )
        for field in ("attention", "head"):
            if not isinstance(getattr(self, field), bool):
                raise PolicyError(f"{field}={getattr(self, field)!r} must be True or False")
        if type(self.wide_layers) is not int or not 0 <= self.wide_layers < 100:
            raise PolicyError(
                f"wide_layers={self.wide_layers!r} must be a whole percentage under 100"
            )
        for field, value in (("history", self.history), ("capacity", self.capacity)):
            if (field, value) != ("capacity", None) and (type(value) is not int or value < 1):
                raise PolicyError(f"{field}={value!r} must be a whole number from 1")

    @property
    def kind(self) -> Any:
        """The subclass of `recipes.Recipe` that `scaling` names."""
        return RECIPES.find(self.scaling)

    @property
    def wide_depth(self) -> str:
        """`wide_layers` as a pattern's depth."""
        return f"-{self.wide_layers}%:"


@dataclasses.dataclass(frozen=True)
class Override:
    """Other settings for the parameters and modules whose path `pattern` matches.

    The pattern is a glob that may match any run of a path's components: `head`, `*norm*`,
    `blocks/*/mlp`. Fields left out keep the policy's value, except that changing `param_dtype`
    resets `optimizer` to "plain". Of several overrides that match, later ones win.

    A component that is an index or a slice names a depth: `blocks/0`, `blocks/2:6`. On the zoo's
    scanned models it may also count from the end: `blocks/-1/mlp`, `blocks/-4:`.

    Attributes:
      pattern: the glob.
      param_dtype: replaces the policy's, unless None.
      compute_dtype: replaces the policy's, unless None.
      optimizer: replaces the policy's, unless None.
      fp8: another recipe, None to turn fp8 off, or "inherit" to keep the policy's.
      frozen: another format, None for none, or "inherit".
      saved_activations: likewise.
      serving: likewise. A head, an embedding or a router takes this very format only if the pattern
        names it. Under a wider pattern it keeps the default that goes with this format.
    """

    pattern: str
    _: dataclasses.KW_ONLY
    param_dtype: str | None = None
    compute_dtype: str | None = None
    optimizer: str | Formats | None = None
    fp8: Fp8 | str | None = "inherit"  # None turns it off
    frozen: str | None = "inherit"
    saved_activations: str | None = "inherit"
    serving: str | None = "inherit"

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str) or not self.pattern.strip("/"):
            raise PolicyError(f"an override's pattern must be a path or a glob: {self.pattern!r}")
        normalise_fields(self)
        if not self.changes():
            raise PolicyError(f"the override {self.pattern!r} sets nothing; give it a field")

    def changes(self) -> dict[str, Any]:
        """The fields that this override sets."""
        fields = dataclasses.fields(self)[1:]
        return {f.name: value for f in fields if (value := getattr(self, f.name)) != f.default}

    @property
    def affects_storage(self) -> bool:
        """Whether this override changes how a parameter or its optimizer state is stored."""
        return self.param_dtype is not None or self.optimizer is not None


def formats_of(optimizer: str | Formats, param_dtype: str) -> Formats:
    """The formats that a policy's `optimizer` field stands for."""
    if isinstance(optimizer, Formats):
        word = storage.get(optimizer.weights).dtypes.word
        if word != param_dtype:
            raise PolicyError(
                f"weights={optimizer.weights!r} needs param_dtype={word!r}, not {param_dtype!r}"
            )
        return optimizer
    check_choice("optimizer variant", optimizer, VARIANTS)
    weights, first, second = (name.format(param_dtype) for name in VARIANTS[optimizer])
    if weights not in storage.names():
        raise PolicyError(
            f"optimizer={optimizer!r} can't hold {param_dtype} weights; "
            f"use param_dtype={'float16' if 'scaled' in optimizer else 'bfloat16'!r}, "
            "or optimizer='plain'"
        )
    return Formats(weights=weights, first_moment=first, second_moment=second)


def from_fields(kind: type[T], fields: object) -> T:
    """`kind(**fields)`, with a clear error for a field that is wrong or missing."""
    if isinstance(fields, kind):
        return fields
    if not isinstance(fields, Mapping):
        raise PolicyError(f"expected a {kind.__name__} or a mapping of its fields: {fields!r}")
    known = {f.name: f for f in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for name in fields:
        check_choice(f"{kind.__name__} field", name, known)
    for name, field in known.items():
        if field.default is dataclasses.MISSING and name not in fields:
            raise PolicyError(f"{kind.__name__} needs the field {name!r}")
    return kind(**fields)


def normalise_fields(settings: Any) -> None:
    """Turns dtypes into their names and mappings into objects, in a policy or an override."""
    for field in ("param_dtype", "compute_dtype"):
        value = getattr(settings, field)
        if value is not None or not isinstance(settings, Override):
            object.__setattr__(settings, field, dtype_name(field, value, DTYPES))
    if isinstance(settings.optimizer, Mapping):
        object.__setattr__(settings, "optimizer", from_fields(Formats, settings.optimizer))
    unset = (None, "inherit") if isinstance(settings, Override) else (None,)
    if settings.fp8 not in unset:
        object.__setattr__(settings, "fp8", from_fields(Fp8, settings.fp8))
    for field, choices in _OPTIONAL.items():
        if (value := getattr(settings, field)) not in unset:
            object.__setattr__(settings, field, dtype_name(field, value, choices))
    if settings.serving not in unset:
        served.FORMATS.find(settings.serving)


def dtype_name(field: str, dtype: Any, choices: tuple[str, ...]) -> str:
    """The name of `dtype`. Raises an error that names `field` unless it is one of `choices`."""
    try:
        name = dtype if dtype is None or isinstance(dtype, str) else jnp.dtype(dtype).name
    except TypeError:
        name = dtype
    check_choice(field, name, choices)
    return str(name)
