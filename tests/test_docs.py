"""The examples, and the Python in the README and the docs, run as they stand."""

import dataclasses
import importlib
import inspect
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
    "page", [p for p in PAGES if re.search("``` ?py", p.read_text())], ids=lambda p: p.name
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, blocks = {"__name__": __name__}, BLOCK.findall(page.read_text())
    assert len(blocks) == len(re.findall(r"``` ?py", page.read_text())), "a block would not run"
    for block in blocks:
        for published, tiny in STAND_INS.items():
            block = block.replace(published, str(ROOT / "tests/zoo/models/reference" / tiny))
        exec(compile(block, str(page), "exec"), names)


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
    sections = {"model": "docs/models.md", "data": "docs/data.md"}

    def is_documented(name):
        section, _, key = name.partition(".")
        if section in sections and f"`{key}`" in (ROOT / sections[section]).read_text():
            return True
        return f"`{name}`" in manual

    assert [name for name in names if not is_documented(name)] == []


def public_functions():
    modules = "policies policies.mcf policies.scaling policies.storage policies.compute.recipes zoo"
    modules += " zoo.allocator zoo.commands zoo.config zoo.data zoo.models zoo.pretrained"
    for module in map(importlib.import_module, modules.split()):
        yield from (getattr(module, name) for name in module.__all__)
    yield from (getattr(policies.Policy, name) for name in dir(policies.Policy) if name[0] != "_")


def test_public_functions_have_arguments_results_and_an_example():
    lacking = []
    for function in filter(inspect.isroutine, public_functions()):
        signature, text = inspect.signature(function), inspect.getdoc(function) or ""
        wanted = [f"{name}:" for name in signature.parameters if name != "self"]
        wanted += ["Returns:"] * (signature.return_annotation is not None) + [">>>"]
        lacking += [f"{function.__qualname__} {part}" for part in wanted if part not in text]
    assert lacking == []


def test_nothing_names_a_package_that_is_not_published():
    files = [*PAGES, *(ROOT / "policies").rglob("*.py"), *(ROOT / "zoo").rglob("*.py")]
    assert [path for path in files if "precision-zoo[" in path.read_text()] == []
