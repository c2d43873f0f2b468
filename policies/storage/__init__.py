"""Storage formats, which hold a weight or a moment between steps. `Format` is experimental."""

from policies.errors import PolicyError
from policies.registry import Registry
from policies.storage.base import Format, Stored, Words, is_stored
from policies.storage.two_pass import ScaledFormat

__all__ = ["Format", "ScaledFormat", "Stored", "Words", "get", "is_stored", "names", "register"]

_FORMATS = Registry[Format]("storage format", PolicyError)
_FORMATS.register_package(__name__, "FORMATS")


def get(name: str) -> Format:
    """Looks up a storage format.

    Args:
      name: one of `storage.names()`.

    Returns:
      The format.

    Examples:
      >>> import jax.numpy as jnp
      >>> from policies import storage
      >>> stored = storage.get("bfloat16_pair").store(jnp.float32(256.5))
      >>> float(stored.word), float(stored.low)
      (256.0, 0.5)
    """
    return _FORMATS.find(name)


def register(format: Format) -> Format:
    """Adds a storage format, so that `policies.Formats` can name it.

    Args:
      format: the format. No different format may have its name.

    Returns:
      The same format.

    Examples:
      >>> from policies import storage
      >>> class Half(storage.Format):
      ...     def encode(self, value, noise):
      ...         return storage.Words(value)
      ...     def decode(self, words):
      ...         return words.word.astype("float32")
      >>> half = storage.register(Half("half", storage.Words("float16")))  # doctest: +SKIP
    """
    return _FORMATS.register(format)


def names() -> list[str]:
    """Lists the storage formats.

    Returns:
      The names that `get` takes, registered ones included.

    Examples:
      >>> from policies import storage
      >>> "bfloat16_pair" in storage.names()
      True
    """
    return _FORMATS.names()
