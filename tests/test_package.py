"""The wheel holds all that the commands need."""

import os
import pathlib
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.zoo import runs


@pytest.mark.slow
def test_a_wheel_trains_from_any_folder(tmp_path):
    source = tmp_path / "source"
    for name in ("policies", "zoo", "configs"):
        shutil.copytree(
            runs.ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(runs.ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = set(wheel.namelist())
    modules = [path for name in ("policies", "zoo") for path in (source / name).rglob("*.py")]
    assert {path.relative_to(source).as_posix() for path in modules} <= packed

    (tmp_path / "elsewhere").mkdir()
    flags = runs.flags("", "stdlib", **runs.CHEAPEST)
    flags.remove("--workdir=")
    result = subprocess.run(
        [sys.executable, "-m", "zoo", "train", *flags],
        cwd=tmp_path / "elsewhere",
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert pathlib.Path(tmp_path, "elsewhere/runs/gpt_collage-fp32/checkpoints/4").is_dir()
