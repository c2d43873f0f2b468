"""The flags that several benchmarks have."""

import argparse
from collections.abc import Iterable

import policies


def add_names(
    parser: argparse.ArgumentParser, name: str, choices: Iterable[str], default: Iterable[str] = ()
) -> None:
    """Adds a positional list of `choices`. Its default is `default`, or else all of them."""
    choices, default = list(choices), list(default)

    # argparse's own `choices` refuses a list as the default, in Python 3.11.
    def checked(value: str) -> str:
        if value not in choices:
            raise argparse.ArgumentTypeError(f"{value!r} is none of {', '.join(choices)}")
        return value

    text = f"any of {', '.join(choices)}; by default {', '.join(default) or 'all'}"
    parser.add_argument(name, nargs="*", type=checked, default=default or choices, help=text)


def add_presets(parser: argparse.ArgumentParser, default: Iterable[str] = ()) -> None:
    add_names(parser, "presets", policies.names(), default)


def policy_for(name: str) -> policies.Policy:
    """A preset, or `collage_plus` with the recipe of that name."""
    if name in policies.names():
        return policies.get(name)
    return policies.get("collage_plus").replace(fp8=policies.Fp8(scaling=name, attention=False))


def add_keys(parser: argparse.ArgumentParser) -> None:
    """Adds `--set KEY=VALUE`. `dict(args.set)` gives the overrides."""

    def pair(text: str) -> tuple[str, str]:
        key, is_pair, value = text.partition("=")
        if not is_pair:
            raise argparse.ArgumentTypeError(f"{text!r} must look like steps=10")
        return key, value

    text = "changes a key of the run's config; may be repeated"
    parser.add_argument(
        "--set", type=pair, action="append", default=[], metavar="KEY=VALUE", help=text
    )
