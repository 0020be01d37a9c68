"""A server says at its start if a chat's replies would not end where the template ends a turn."""

import pytest
from msgspec.structs import replace

from samebit.tokenizer_manager.chat_template import ChatTemplate
from samebit.tokenizer_manager.tokenizer import Tokenizer
from samebit.tokenizer_manager.turn_end import warn_of_endless_turns

from support.scripted import CONFIG
from support.toy_templates import turns
from support.toy_tokenizers import END, EOS, TOY


def warnings(caplog, source, *eos):
    tokenizer = Tokenizer(TOY.to_str(), EOS, ChatTemplate(source, {}))
    warn_of_endless_turns(replace(CONFIG, eos_token_ids=eos), tokenizer)
    return caplog.messages


def test_the_warning_names_the_token_and_the_cure(caplog):
    source = turns("{{ m.content }} <end>\n", after="<eos>")
    assert not warnings(caplog, source, END)
    [warning] = warnings(caplog, source)
    assert "with <end>," in warning and f"""--hf-overrides '{{"eos_token_id": [{EOS}, {END}]}}'""" in warning


@pytest.mark.parametrize("source", [None, turns("{{ m.content }};"), turns("<end>{{ m.content }}"), "{{ a.b }}"])
def test_a_template_that_has_no_such_token_gets_none(caplog, source):
    assert not warnings(caplog, source)
