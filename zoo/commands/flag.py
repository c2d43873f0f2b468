"""Deferred absl flag definitions, which a command lists in `FLAGS`. The arguments are absl's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from absl import flags


def _deferred(define: Any) -> Callable[..., Callable[..., Any]]:
    return lambda *args: functools.partial(define, *args)


string, strings, enum = map(_deferred, (flags.DEFINE_string, flags.DEFINE_list, flags.DEFINE_enum))
boolean, integer = map(_deferred, (flags.DEFINE_bool, flags.DEFINE_integer))
number = _deferred(flags.DEFINE_float)

Values = flags.FlagValues
Overrides = Mapping[str, str]  # the text of each `--config.KEY=VALUE`, by its key
