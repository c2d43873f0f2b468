"""A policy's fields and their checks: the base of `Policy` that the subpackages depend on."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar

from policies import storage
from policies.errors import PolicyError, check_choice
from policies.registry import Registry
from policies.spec.fields import (
    DTYPES,
    Formats,
    Fp8,
    Override,
    dtype_name,
    formats_of,
    from_fields,
    normalise_fields,
)
from policies.tracing import paths

SCALINGS = ("none", "loss", "propagate")
GRADIENT_DTYPES = (*DTYPES, "float8_e5m2")
PRESETS = Registry[Any]("preset", PolicyError)  # `policies.presets` fills it

P = TypeVar("P", bound="Spec")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The fields of a `Policy`, without its training methods. `Policy` documents each field."""

    param_dtype: str = "float32"
    compute_dtype: str = "float32"
    fp8: Fp8 | None = None
    optimizer: str | Formats = "plain"
    scaling: str = "none"
    gradient_dtype: str | None = None
    accumulation_dtype: str = "float32"
    strict: bool = False
    overrides: tuple[Override, ...] = ()
    frozen: str | None = None
    saved_activations: str | None = None
    serving: str | None = None

    def __post_init__(self) -> None:
        normalise_fields(self)
        object.__setattr__(self, "overrides", _as_overrides(self.overrides))
        formats_of(self.optimizer, self.param_dtype)
        check_choice("scaling", self.scaling, SCALINGS)
        if not isinstance(self.strict, bool):
            raise PolicyError(f"strict={self.strict!r} must be True or False")
        name = dtype_name("accumulation_dtype", self.accumulation_dtype, ("float32", "bfloat16"))
        object.__setattr__(self, "accumulation_dtype", name)
        self._check_scaling()
        for override in self.overrides:
            self._with([override])

    def _check_scaling(self) -> None:
        if self.gradient_dtype is not None:
            name = dtype_name("gradient_dtype", self.gradient_dtype, GRADIENT_DTYPES)
            object.__setattr__(self, "gradient_dtype", name)
        if self.scaling == "loss" and self.propagates:
            raise PolicyError("scaling='loss' and propagated scales exclude each other; choose one")
        if self.frozen not in (None, "bfloat16") and self.propagates:
            raise PolicyError(
                f"frozen={self.frozen!r} and propagated scales exclude each other; "
                "use frozen='bfloat16'"
            )
        if self.saves_in_fp8 and self.propagates:
            raise PolicyError(
                "saved_activations='float8' and propagated scales exclude each other; "
                "use saved_activations=None, or a policy such as collage_fp8"
            )
        if self.propagates:
            return
        if self.gradient_dtype is not None:
            raise PolicyError(f"gradient_dtype={self.gradient_dtype!r} needs scaling='propagate'")
        if storage.get(self.formats.weights).dtypes.scale:
            raise PolicyError(f"weights in {self.formats.weights!r} need scaling='propagate'")

    @property
    def recipes(self) -> list[Fp8]:
        """The fp8 recipes of the policy and of its overrides."""
        return [r for r in (self.fp8, *(o.fp8 for o in self.overrides)) if isinstance(r, Fp8)]

    @property
    def patterns(self) -> list[str]:
        """The patterns that set some of a model apart. Its stacks are cut at their depths."""
        late = [recipe.wide_depth for recipe in self.recipes if recipe.wide_layers]
        return [*(override.pattern for override in self.overrides), *late]

    @property
    def propagates(self) -> bool:
        """Whether the model runs under `scalify`."""
        return self.scaling == "propagate" or any(r.kind.propagates for r in self.recipes)

    @property
    def reads_bfloat16(self) -> bool:
        """Whether the forward pass sees its weights rounded to bfloat16, overrides aside."""
        return "bfloat16" in (self.param_dtype, self.compute_dtype)

    @property
    def saves_in_fp8(self) -> bool:
        """Whether the policy or one of its overrides keeps activations in fp8."""
        return "float8" in (self.saved_activations, *(o.saved_activations for o in self.overrides))

    @property
    def serves(self) -> bool:
        """Whether the policy or one of its overrides rounds weights to a served format."""
        return bool({self.serving, *(o.serving for o in self.overrides)} - {None, "inherit"})

    @property
    def without_serving(self) -> Self:
        """This policy with no `serving`, in its overrides either."""
        return without(self, "serving")

    @property
    def delayed_recipes(self) -> list[Fp8]:
        """Those of `recipes` that keep a history of maxima."""
        return [recipe for recipe in self.recipes if recipe.kind.keeps_history]

    @property
    def name(self) -> str:
        """The name of the preset that equals this policy, or else its fields as JSON."""
        return next((name for name, p in PRESETS.items() if p == self), self.to_json())

    @property
    def formats(self) -> Formats:
        """The storage formats that `optimizer` stands for."""
        return formats_of(self.optimizer, self.param_dtype)

    def replace(self, **changes: object) -> Self:
        """Copies the policy with some fields changed.

        Args:
          **changes: the new value of each field to change.

        Returns:
          A new policy, checked as the constructor checks it.

        Examples:
          >>> import policies
          >>> policies.get("bf16").replace(optimizer="plus").name
          'collage_plus'
        """
        return from_fields(type(self), {**vars(self), **changes})

    def at(self, *names: str) -> Self:
        """Resolves the overrides for one parameter or module.

        Args:
          *names: its paths. An override applies if it matches any of them.

        Returns:
          A policy with the matching overrides applied, and no overrides left.

        Examples:
          >>> import policies
          >>> policy = policies.get("bf16").replace(overrides={"head": {"param_dtype": "float32"}})
          >>> policy.at("head/kernel").param_dtype, policy.at("mlp/kernel").param_dtype
          ('float32', 'bfloat16')
        """
        if not self.overrides:
            return self
        return self._with(
            o for o in self.overrides if any(paths.matches(o.pattern, name) for name in names)
        )

    def check_patterns(self, names: Iterable[str], *, storage_only: bool = False) -> None:
        """Checks that every override matches something.

        Args:
          names: the paths of a model's parameters and modules.
          storage_only: whether to check only overrides that set `param_dtype` or `optimizer`.

        Raises:
          PolicyError: if an override matches none of `names`.

        Examples:
          >>> import policies
          >>> policy = policies.Policy(overrides={"head": {"compute_dtype": "bfloat16"}})
          >>> policy.check_patterns(["mlp"])
          Traceback (most recent call last):
          policies.errors.PolicyError: the override 'head' matches nothing; paths are made of mlp
        """
        names = set(names) - {""}
        for override in self.overrides:
            if storage_only and not override.affects_storage:
                continue
            if not any(paths.matches(override.pattern, name) for name in names):
                parts = sorted({part for name in names for part in name.split("/")})
                shown = ", ".join(parts[:40]) + (", ..." if len(parts) > 40 else "")
                raise PolicyError(
                    f"the override {override.pattern!r} matches nothing; paths are made of {shown}"
                )

    def to_dict(self) -> dict[str, Any]:
        """Converts the policy to plain data.

        Returns:
          The fields as JSON's types, which `from_dict` reads.

        Examples:
          >>> import policies
          >>> policies.get("collage_plus").to_dict()["optimizer"]
          'plus'
        """
        return json.loads(self.to_json())

    def to_json(self) -> str:
        """Converts the policy to JSON.

        Returns:
          The text of an object with every field, which `from_json` reads.

        Examples:
          >>> import policies
          >>> '"param_dtype": "bfloat16"' in policies.get("bf16").to_json()
          True
        """
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Builds a policy from plain data.

        Args:
          fields: a value for each field that isn't the default. Nested objects may be mappings.

        Returns:
          The policy.

        Examples:
          >>> import policies
          >>> policies.Policy.from_dict({"compute_dtype": "bfloat16"}).name
          'mixed_bf16'
        """
        return from_fields(cls, fields)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Builds a policy from JSON.

        Args:
          text: a JSON object of fields, as `to_json` writes it.

        Returns:
          The policy.

        Examples:
          >>> import policies
          >>> policies.Policy.from_json(policies.get("bf16").to_json()).name
          'bf16'
        """
        try:
            return cls.from_dict(json.loads(text))
        except PolicyError:
            raise
        except RecursionError:
            raise PolicyError("a policy's JSON can't be read: it is nested too deep") from None
        except ValueError as error:
            raise PolicyError(f"a policy's JSON can't be read: {error}") from None

    def _with(self, overrides: Iterable[Override]) -> Self:
        fields = {**vars(self), "overrides": ()}
        if self.propagates:
            fields["scaling"] = "propagate"
        for override in overrides:
            if override.param_dtype not in (None, fields["param_dtype"]):
                fields["optimizer"] = "plain"
            fields.update(override.changes())
        return type(self)(**fields)


def without(policy: P, field: str) -> P:
    """`policy` with `field` unset, in its overrides too. Scales that propagated still do."""
    kept = [o for o in policy.overrides if set(o.changes()) != {field}]
    overrides = [from_fields(Override, vars(o) | {field: "inherit"}) for o in kept]
    scaling = "propagate" if field == "fp8" and policy.propagates else policy.scaling
    return policy.replace(overrides=overrides, scaling=scaling, **{field: None})


def _as_overrides(overrides: object) -> tuple[Override, ...]:
    if isinstance(overrides, Mapping):
        overrides = [
            {"pattern": pattern, **fields} if isinstance(fields, Mapping) else fields
            for pattern, fields in overrides.items()
        ]
    if not isinstance(overrides, list | tuple):
        raise PolicyError(f"overrides must be a list or a mapping, not {overrides!r}")
    return tuple(from_fields(Override, override) for override in overrides)
