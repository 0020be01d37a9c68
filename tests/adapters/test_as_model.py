"""An adapter's folder as the model that is served."""

import argparse
import json
import shutil
import urllib.request

import pytest

from samebit.base.errors import FatalError
from samebit.cli import fingerprint
from samebit.config.settings import Settings
from samebit.engine import prepare

from support.folders import edit_json
from support.models import load
from support.server import launch


def prepared(folder, **settings):
    return prepare(Settings(model_path=str(folder), **settings))


def printed_fingerprint(folder, capsys):
    assert fingerprint.run(argparse.Namespace(model=folder, json=False, server_flags=[])) == 0
    return capsys.readouterr().out.strip()


def test_it_is_the_default_adapter_of_its_base(folder, base):
    shutil.copy(base / "config.json", folder)  # as some trainers do
    settings, config = prepared(folder, served_model_name="tuned", lora_paths={"other": "/other"})
    assert (settings.model_path, settings.model_name, settings.default_adapter) == (str(base), "tuned", "tuned")
    assert settings.enable_lora and settings.lora_paths == {"tuned": str(folder), "other": "/other"}
    assert config.folder == config.tokenizer_folder == str(base)


def test_the_highest_rank_is_raised_unless_it_is_set(folder):
    assert prepared(folder)[0].max_lora_rank is None
    edit_json(folder / "adapter_config.json", rank_pattern={"q_proj": 300})
    assert [prepared(folder, max_lora_rank=given)[0].max_lora_rank for given in (None, 8)] == [300, 8]


def test_its_template_and_tokenizer_come_before_the_bases_and_after_the_flags(folder, base):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert prepared(folder)[1].chat_template == "{{ messages }}"
    assert prepared(folder, chat_template="{{ other }}")[1].chat_template == "{{ other }}"
    shutil.copy(base / "tokenizer.json", folder)
    assert prepared(folder)[1].tokenizer_folder == str(folder)
    assert prepared(folder, tokenizer_path=str(base))[1].tokenizer_folder == str(base)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"base_model_name_or_path": None}, "has no base_model_name_or_path.* --lora-paths"),
        ({"base_model_name_or_path": "/gone"}, "base model was not found: /gone is not a folder.* --lora-paths"),
        ({"use_dora": True}, "DoRA"),
    ],
)
def test_one_that_cannot_be_served(folder, changes, cause):
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(FatalError, match=cause):
        prepared(folder)


def test_its_fingerprint_is_that_of_the_loaded_adapter(saved, base, capsys):
    scheduler = load(base, enable_lora=True, lora_paths={"tuned": str(saved)}, threads=1)
    [loaded] = scheduler.control.state.adapters
    assert printed_fingerprint(saved, capsys) == loaded.system_fingerprint != printed_fingerprint(base, capsys)


@pytest.mark.slow
def test_a_server_answers_with_it(saved, capsys):
    body = json.dumps({"model": str(saved), "prompt": "a", "max_tokens": 2}).encode()
    with launch(saved) as server, urllib.request.urlopen(f"{server.url}/v1/completions", body) as reply:
        assert json.load(reply)["system_fingerprint"] == printed_fingerprint(saved, capsys)
