"""absl's flags as values, so that a command can list its own. They take absl's arguments."""

import functools
from collections.abc import Callable
from typing import Any

from absl import flags


def _deferred(define: Any) -> Callable[..., Callable[..., Any]]:
    return lambda *args: functools.partial(define, *args)


string, strings, enum = map(_deferred, (flags.DEFINE_string, flags.DEFINE_list, flags.DEFINE_enum))
boolean, integer = map(_deferred, (flags.DEFINE_bool, flags.DEFINE_integer))
number = _deferred(flags.DEFINE_float)
