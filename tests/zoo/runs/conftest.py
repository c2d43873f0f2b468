import pytest

from tests.zoo import runs


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return runs.write_text(tmp_path_factory.mktemp("data") / "text.txt")
