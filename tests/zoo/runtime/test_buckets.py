"""Which client reaches a bucket, and how its failures read, against the fake bucket."""

import contextlib
import os

import pytest

from tests.zoo import fake_bucket
from tests.zoo.commands_in_turn import Process
from zoo.runtime import buckets

# Enough for the libraries that import TensorFlow if they find it. Its gfile can do nothing.
TENSORFLOW = {"__init__.py": "", "io.py": "gfile = None", "errors.py": "NotFoundError = OSError"}


@pytest.mark.slow
def test_with_tensorflow_installed_gcsfs_is_used_and_fails_in_one_line(tmp_path, capfd):
    (tmp_path / "tensorflow").mkdir()
    for name, source in TENSORFLOW.items():
        (tmp_path / "tensorflow" / name).write_text(source)
    with fake_bucket.serving() as (_, environment):
        del environment["EPATH_USE_TF"]
        environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), os.getenv("PYTHONPATH", ".")])
        with contextlib.closing(Process(environment)) as process:
            for bucket, message in [
                (fake_bucket.NAME, "holds no checkpoint"),
                ("status-400", "Cloud Storage failed (Bad Request"),
                ("status-401", "Cloud Storage failed (Unauthorized"),
            ]:
                status, out = process.run("sample", f"--model=gs://{bucket}/run")
                assert status == 1 and message in out and len(out.splitlines()) == 1, out
    assert "Traceback" not in capfd.readouterr().err


def test_an_error_from_elsewhere_keeps_its_traceback():
    with pytest.raises(ValueError, match="a bug"), buckets.as_user_errors():
        raise ValueError("a bug")
