"""The examples, and the Python in the README and the docs, run as they stand."""

import dataclasses
import re
import runpy

import pytest

import policies
from tests.zoo.runs import ROOT
from zoo.config import Run

PAGES = [ROOT / "README.md", ROOT / "WORKSPACE.md", *sorted(ROOT.glob("docs/*.md"))]
STAND_INS = {
    "openai-community/gpt2": "gpt2",
    "google-bert/bert-base-uncased": "bert",
    "FacebookAI/roberta-base": "roberta",
}
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_learns_without_the_zoo(path, capsys):
    assert not re.search(r"^\s*(from|import) zoo", path.read_text(), re.MULTILINE)
    runpy.run_path(str(path), run_name="__main__")
    losses = [float(x) for x in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in BLOCK.findall(page.read_text()):
        for published, tiny in STAND_INS.items():
            block = block.replace(published, str(ROOT / "tests/zoo/models/reference" / tiny))
        exec(compile(block, str(page), "exec"), names)
    assert len(names) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_coverage_table_is_the_registrys():
    assert policies.scaling.coverage() in (ROOT / "docs/scaling.md").read_text()


def test_every_preset_format_and_config_key_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    keys = []
    for field in dataclasses.fields(Run):
        inner = dataclasses.fields(field.type) if dataclasses.is_dataclass(field.type) else None
        keys += [f"{field.name}.{key.name}" for key in inner] if inner else [field.name]
    names = [*policies.names(), *policies.storage.names(), *keys]
    # The tables for models and data give their keys without the section.
    spelled = {name: re.sub(r"^(model|data)\.", "", name) for name in names}
    assert [name for name in names if f"`{spelled[name]}`" not in manual] == []
