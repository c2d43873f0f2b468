"""An export's card and licence come from the commit that its first run began with."""

import shutil
import time
from unittest import mock

import pytest
from huggingface_hub import ModelCard, constants

from tests.zoo import fake_hub, runs
from tests.zoo.pretrained import served_models
from zoo.checkpoints import store, workdir
from zoo.commands import main
from zoo.config import Run
from zoo.pretrained import credits
from zoo.runtime import hub

NAME = "someone/tiny_model"
CARD = "---\nlicense: other\nlicense_name: first\nlicense_link: LICENSE.txt\n---\nHello"
LICENCE = b"\xa9 the first terms\r\n"


def export(model, output, *flags):
    assert main(["export", f"--model={model}", f"--output={output}", *flags]) == 0


@pytest.fixture
def base(tmp_path):
    return served_models.publish(tmp_path / "base", layers=1)


@pytest.mark.slow
def test_the_licence_passes_through_runs_and_exports(base, tmp_path):
    files = {path.name: path.read_bytes() for path in base.iterdir()}
    text, first = runs.write_text(tmp_path / "private.txt"), tmp_path / "first"
    with fake_hub.serving(tmp_path / "cache") as server:
        commit = server.publish(NAME, files | {"README.md": CARD, "LICENSE.txt": LICENCE})
        assert runs.train(first, text, init_from=NAME, steps=1, **runs.CHEAPEST) == 0
        server.publish(NAME, files | {"LICENSE.txt": "later terms"})
        fake_hub.start_afresh()
        shutil.rmtree(tmp_path / "cache")
        server.failures |= dict.fromkeys(["api", "README.md", "LICENSE.txt"], 503)
        export(first, tmp_path / "out")
        assert "Held-out loss in training" in (tmp_path / "out/README.md").read_text()

        # A second run keeps the credit, so the first may go.
        credits.keep(str(first), workdir.absolute(shutil.copytree(first, tmp_path / "second")))
        shutil.rmtree(first)
        assert credits.find(f"{tmp_path}/second").files == {"LICENSE.txt": LICENCE}
    (tmp_path / "a.README.md").write_text("mine")
    export(tmp_path / "out", tmp_path / "a.gguf", "--tokenizer=bytes")

    assert (tmp_path / "a.README.md").read_text() == "mine"
    for path, licence in {"out/README.md": "LICENSE.txt", "a-2.README.md": "a.LICENSE.txt"}.items():
        card = ModelCard.load(tmp_path / path)
        stated = card.data.to_dict()
        assert (stated["base_model"], stated["base_model_revision"]) == (NAME, commit)
        assert (stated["license_name"], stated["license_link"]) == ("first", licence)
        assert stated["base_model_relation"] == "finetune"
        assert (tmp_path / path).with_name(licence).read_bytes() == LICENCE
        assert tmp_path.name not in card.content and "private" not in card.content


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_licence_out_of_reach_is_reported_at_once_and_read_later(is_offline, tmp_path):
    root = workdir.absolute(tmp_path)
    with fake_hub.serving(tmp_path / "cache") as server:
        server.publish(NAME, {"config.json": "{}", "README.md": CARD, "LICENSE.txt": LICENCE})
        hub.revision(NAME)
        constants.HF_HUB_OFFLINE, server.failures["README.md"] = is_offline, 503
        assert "copy its licence" in credits.find(NAME).problem and not time.sleep.called
        credits.keep(NAME, root)
        constants.HF_HUB_OFFLINE, server.failures = False, {}
        with mock.patch.object(credits.locating, "locate", lambda _: root / "checkpoints/1"):
            found = credits.find(str(tmp_path))
    assert (found.files, found.problem) == ({"LICENSE.txt": LICENCE}, "")


def test_a_local_cards_text_stays_text(base, tmp_path):
    name = "a | <b>[c](d)</b> `e`\n---\nf: g"
    card = ModelCard("---\nlicense_link: /home/someone/terms\nbase_model: its/parent\n---\n")
    card.data.license = name
    card.save(base / "README.md")
    (base / "license_key.txt").write_text("private")
    export(base, tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.license == " ".join(name.split())
    assert r"| a \| \<b\>\[c\]\(d\)\</b\> \`e\` --- f\: g |" in card.text
    assert "someone" not in card.content and card.data.base_model is None
    assert not (tmp_path / "out/license_key.txt").exists()


def test_a_run_that_is_gone_is_not_taken_for_a_name_on_the_hub(tmp_path, monkeypatch):
    manifest = store.Manifest(1, {}, Run(init_from="gone/run").to_dict(), {}, {})
    manifest.data["provenance"] = {"revisions": {}}
    monkeypatch.setattr(credits.locating, "locate", lambda _: tmp_path / "checkpoints/1")
    monkeypatch.setattr(store, "read_manifest", lambda _: manifest)
    with fake_hub.serving(tmp_path / "cache"):
        found = credits.find(str(tmp_path))
    assert not found.base and "gone/run, which is gone" in found.problem
