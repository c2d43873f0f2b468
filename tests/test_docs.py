"""The manual is short and complete, and its Python and the examples run as they stand."""

import importlib
import inspect
import re
import runpy

import jax
import pytest

import policies
import zoo
from tests.released import interface
from tests.zoo.runs import ROOT
from zoo import commands
from zoo.config import Run

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, ROOT / "WORKSPACE.md", ROOT / "CHANGELOG.md"]
STAND_INS = {
    "openai-community/gpt2": "gpt2",
    "google-bert/bert-base-uncased": "bert",
    "FacebookAI/roberta-base": "roberta",
}
GRPO = ROOT / "examples/grpo.py"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted({*ROOT.glob("examples/*.py")} - {GRPO}), ids=lambda path: path.name
)
def test_an_example_learns_without_the_zoo(path, capsys):
    assert not re.search(r"^\s*(from|import) zoo", path.read_text(), re.MULTILINE)
    runpy.run_path(str(path), run_name="__main__")
    losses = [float(x) for x in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
def test_grpos_reward_rises_and_its_later_steps_compile_nothing(capsys, caplog):
    names = runpy.run_path(str(GRPO), run_name="__main__")
    rewards = [float(x) for x in re.findall(r"reward ([\d.]+)", capsys.readouterr().out)]
    assert rewards[0] < 0.2 and rewards[-1] > 0.8
    with jax.log_compiles():
        zoo.generate(names["trainer"].model, names["prompts"], names["ANSWER"], 1, seed=1000)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if re.search("``` ?py", p.read_text())], ids=lambda p: p.name
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, blocks = {"__name__": __name__}, BLOCK.findall(page.read_text())
    assert len(blocks) == len(re.findall(r"``` ?py", page.read_text())), "a block would not run"
    for block in blocks:
        if "import tunix" in block:
            continue  # tests/test_tunix.py runs it, where Tunix is installed.
        for published, tiny in STAND_INS.items():
            block = block.replace(published, str(ROOT / "tests/zoo/models/reference" / tiny))
        exec(compile(block, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) < 20_000


@pytest.mark.parametrize("command", commands.COMMANDS)
def test_each_command_has_a_page_with_its_flags(command):
    page = (ROOT / f"docs/commands/{command}.md").read_text()
    # `compare` takes these from `train`, and the commands that load a model take `--workdir` as
    # another name for `--model`.
    shared = {"compilation_cache", "coordinator_address", "num_processes", "process_id", "workdir"}
    names = set(interface.flags(command).split()) - (set() if command == "train" else shared)
    assert [name for name in names if not re.search(rf"--(no)?{name}\b", page)] == []


def test_the_source_names_only_pages_that_exist():
    folders = ("policies", "zoo", "configs", "benchmarks")
    source = "".join(path.read_text() for each in folders for path in ROOT.glob(f"{each}/**/*.py"))
    named = re.findall(r"docs/[\w/]+\.md", source)
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_coverage_table_is_the_registrys():
    assert policies.scaling.coverage() in (ROOT / "docs/scaling.md").read_text()


def test_every_preset_format_and_config_key_is_documented():
    manual = "".join(page.read_text() for page in MANUAL)
    keys = Run().by_key()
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
    modules += " zoo.training"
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
