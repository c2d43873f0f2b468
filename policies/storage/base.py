"""The interface of a storage format. Experimental: it may change in any release."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from policies.errors import PolicyError
from policies.numerics import ScaledArray, is_scaled


class Words(NamedTuple):
    """The arrays that hold one tensor."""

    word: Any
    low: Any = None
    scale: Any = None


@dataclasses.dataclass(frozen=True)
class Format:
    """Encodes a float32 tensor as words and decodes it again.

    `encode` may leave its words wide: `narrow` casts them to `dtypes`.
    """

    name: str
    dtypes: Words
    roles: ClassVar[tuple[str, ...]] = ("weights", "first_moment", "second_moment")
    is_random: ClassVar[bool] = True  # if not, `noise` is a single zero
    partner: ClassVar[tuple[str, str] | None] = None  # the role and format that share its bytes

    def encode(self, value: jax.Array, noise: jax.Array | None) -> Words:
        """Words for `value`. `noise` has 32 random bits an element; None means to nearest."""
        raise NotImplementedError

    def decode(self, words: Words) -> jax.Array:
        """The float32 value of `words`."""
        raise NotImplementedError

    def check(self, role: str, formats: Mapping[str, str]) -> None:
        """Refuses to hold `role`, or to do so beside the other roles' `formats`."""
        if role not in self.roles:
            only = " or ".join(self.roles)
            raise PolicyError(f"{role}={self.name!r}: that format holds only {only}")
        if self.partner and formats[self.partner[0]] != self.partner[1]:
            raise PolicyError(
                f"{role}={self.name!r} and {self.partner[0]}={self.partner[1]!r} share a byte; "
                "use both or neither"
            )
        if role == "second_moment" and self.underflows:
            raise PolicyError(
                f"second_moment={self.name!r} would underflow to zero; "
                "use optimizer='fp32_moments' or 'scaled_state'"
            )

    @property
    def underflows(self) -> bool:
        """Whether the square of an ordinary gradient is too small for it."""
        return False

    def shape_of(self, words: Words) -> tuple[int, ...]:
        """The tensor's shape. A format that packs several values into a word overrides this."""
        return tuple(words.word.shape)

    def rewrite(self, old: Words, value: jax.Array, noise: jax.Array, skip: ArrayLike) -> Words:
        """Words for `value`. With `skip`, and where the value is the same, they equal `old`.

        This default needs `encode` to give back the words that a value was decoded from. It is the
        one form that TPU compilers reliably fuse; a choice among words costs v5p a temporary.
        """
        return self.encode(select(skip, self.decode(old), value), noise)

    def store(self, value: jax.Array) -> "Stored":
        """`value`, rounded to nearest."""
        return self.narrow(self.encode(value.astype(jnp.float32), None))

    def narrow(self, words: Words) -> "Stored":
        cast = [w if w is None else w.astype(t) for w, t in zip(words, self.dtypes, strict=True)]
        return self.holding(Words(*cast))

    def holding(self, words: Words) -> "Stored":
        return Stored(words.word, words.low, words.scale, self)


class Stored(struct.PyTreeNode):
    """A tensor in a format. A weight's `word` and `scale` live in the model."""

    word: Any
    low: Any
    scale: Any
    format: Format = struct.field(pytree_node=False)

    @property
    def words(self) -> Words:
        return Words(self.word, self.low, self.scale)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor, whatever the shapes of its words."""
        return self.format.shape_of(self.words)

    def narrowed(self) -> "Stored":
        """With each word cast to its format's dtype."""
        return self.format.narrow(self.words)

    def held(self) -> Any:
        """The part of a weight that the model holds."""
        return self.word if self.scale is None else ScaledArray(self.word, self.scale)

    def rest(self) -> "Stored":
        """The part of a weight that the optimizer holds."""
        return self.replace(word=None, scale=None)

    def joined(self, held: Any) -> "Stored":
        return (
            self.replace(word=held.data, scale=held.scale)
            if is_scaled(held)
            else self.replace(word=held)
        )

    def read(self) -> jax.Array:
        """The value, as float32."""
        return self.format.decode(self.words)

    def write(self, value: jax.Array, noise: jax.Array, skip: ArrayLike) -> "Stored":
        """`value` in this format. With `skip`, and where the value is the same, the bits stay."""
        return self.format.narrow(self.format.rewrite(self.words, value, noise, skip))


def select(skip: ArrayLike, old: jax.Array, new: jax.Array) -> jax.Array:
    """`jnp.where`, but nothing at all in a kernel that has already decided not to skip."""
    return new if skip is False else jnp.where(skip, old, new)


def is_stored(node: object) -> bool:
    return isinstance(node, Stored)
