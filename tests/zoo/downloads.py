import pytest

from zoo.errors import UserError
from zoo.runtime import hub


def require(name):
    """Skips the test unless the Hub, or its cache, has the model."""
    try:
        hub.require(name, "config.json")
    except UserError as error:
        pytest.skip(f"no network: {error}")
