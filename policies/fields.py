"""The parts of a policy: formats for the optimizer's tensors, and overrides by path."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax.numpy as jnp

from policies import storage
from policies.errors import PolicyError, unknown

DTYPES = ("float32", "bfloat16", "float16")

# Formats of the weights, the first moment and the second moment; {} is the parameter dtype.
VARIANTS = {
    "plain": ("{}", "{}", "{}"),
    "fp32_moments": ("{}", "float32", "float32"),
    "light": ("{}_pair", "bfloat16", "bfloat16"),
    "plus": ("{}_pair", "bfloat16", "bfloat16_pair"),
    "stochastic": ("{}_stochastic", "bfloat16_stochastic", "bfloat16_stochastic"),
    "8bit": ("{}_low8", "int8_block", "uint8_block"),
}

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Formats:
    """A storage format, by name, for each tensor that the optimizer keeps."""

    weights: str
    first_moment: str
    second_moment: str

    def __post_init__(self) -> None:
        for role, name in dataclasses.asdict(self).items():
            roles = storage.get(name).roles
            if role not in roles:
                raise PolicyError(f"{role}={name!r}: that format holds only {' or '.join(roles)}")
        if self.second_moment in ("float16", "float16_pair"):
            raise PolicyError(
                f"second_moment={self.second_moment!r} would underflow to zero; "
                "use optimizer='fp32_moments', or a bfloat16 format"
            )


@dataclasses.dataclass(frozen=True)
class Override:
    """Other settings for the parameters and modules whose path `pattern` matches.

    The pattern is a glob that may match any run of a path's components: `head`, `*norm*`,
    `blocks/*/mlp`. Fields left out keep the policy's value, except that another `param_dtype`
    brings `optimizer="plain"` with it. Of several overrides that match, later ones win.
    """

    pattern: str
    _: dataclasses.KW_ONLY
    param_dtype: str | None = None
    compute_dtype: str | None = None
    optimizer: str | Formats | None = None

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
    if not isinstance(optimizer, str) or optimizer not in VARIANTS:
        raise PolicyError(unknown("optimizer variant", optimizer, VARIANTS))
    weights, first, second = (name.format(param_dtype) for name in VARIANTS[optimizer])
    if weights not in storage.names():
        raise PolicyError(
            f"optimizer={optimizer!r} can't hold {param_dtype} weights; "
            "use param_dtype='bfloat16', or optimizer='plain'"
        )
    return Formats(weights=weights, first_moment=first, second_moment=second)


def from_fields(kind: type[T], fields: Any) -> T:
    """`kind(**fields)`, with a clear error for a field that is wrong or missing."""
    if isinstance(fields, kind):
        return fields
    if not isinstance(fields, Mapping):
        raise PolicyError(f"expected a {kind.__name__} or a mapping of its fields: {fields!r}")
    known = {f.name: f for f in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for name in fields:
        if name not in known:
            raise PolicyError(unknown(f"{kind.__name__} field", name, known))
    for name, field in known.items():
        if field.default is dataclasses.MISSING and name not in fields:
            raise PolicyError(f"{kind.__name__} needs the field {name!r}")
    return kind(**fields)


def normalise_fields(settings: Any) -> None:
    """Turns dtypes into their names and mappings into objects, in a policy or an override."""
    for field in ("param_dtype", "compute_dtype"):
        value = getattr(settings, field)
        if value is not None or not isinstance(settings, Override):
            object.__setattr__(settings, field, _dtype_name(field, value))
    if isinstance(settings.optimizer, Mapping):
        object.__setattr__(settings, "optimizer", from_fields(Formats, settings.optimizer))


def _dtype_name(field: str, dtype: Any) -> str:
    try:
        name = dtype if dtype is None or isinstance(dtype, str) else jnp.dtype(dtype).name
    except TypeError:
        name = dtype
    if name not in DTYPES:
        raise PolicyError(unknown(field, name, DTYPES))
    return str(name)
