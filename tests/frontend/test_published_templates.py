"""The families' own chat templates, as TRL ships them."""

import importlib.util
from pathlib import Path

import pytest

from samebit.config.settings import Settings
from samebit.frontend.chat_markup.plan import plan_reply
from samebit.frontend.dialects.openai import ChatBody
from samebit.tokenizer_manager.chat_template import ChatTemplate, Conversation

from support.replies import allowed, matcher_of, parsed

pytestmark = pytest.mark.slow  # TRL is an extra

# The format of its calls, whether its reply thinks, and what the template writes after a turn's calls.
WITH_CALLS = {
    "glm4moe": ("glm45", "optional", "<|observation|>"),
    "glm4_7": ("glm47", "open", "<|observation|>"),
    "gptoss": ("harmony", "optional", "<|call|>"),
    "llama3_1": ("llama3", "none", "<|eot_id|>"),
    "olmo3_instruct": ("olmo3", "none", "<|im_end|>"),
    "qwen2_5": ("hermes", "none", "<|im_end|>"),
    "qwen3": ("hermes", "optional", "<|im_end|>"),
    "qwen3_coder": ("qwen3_coder", "none", "<|im_end|>"),
    "qwen3_thinking_2507": ("hermes", "open", "<|im_end|>"),
}
OF_TEXT = [*WITH_CALLS, "gemma", "gemma3", "llama3", "mistral", "olmo3_think", "phi3", "phi4", "phi4_mini", "qwen2"]
OF_PARTS = ["llava_next", "smolvlm"]

SETTINGS, ARGUMENTS = Settings(model_path="toy"), '{"at": "the \\"old\\" pier", "days": 2}'
SCHEMA = {"type": "object", "properties": {"at": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Its height", "parameters": SCHEMA}}]
ASKED, SAID = {"role": "user", "content": "How high?"}, {"role": "assistant", "content": "Two metres."}
CALLING = {
    "role": "assistant",
    "tool_calls": [{"id": "call_1", "function": {"name": "tide", "arguments": ARGUMENTS}}],
    "reasoning": "Look it up.",
}
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "2.04"}


def template_of(name):
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return ChatTemplate((folder / f"{name}.jinja").read_text(), {"bos_token": "<s>", "eos_token": "</s>"})


def prompt_of(template, *messages, **fields):
    return ChatBody(messages=[*messages], **fields).render(template, SETTINGS)[1]


@pytest.mark.parametrize("name", OF_TEXT + OF_PARTS)
def test_a_plain_chat_is_the_templates_own_and_any_other_loses_nothing(name):
    template, turns = template_of(name), [ASKED, SAID, ASKED]
    as_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    own = template.render(Conversation(messages=as_parts if name in OF_PARTS else turns))
    assert prompt_of(template, *turns) == prompt_of(template, *as_parts) == own

    system = {"role": "system", "content": "Be brief."}
    prompt = prompt_of(template, system, ASKED, CALLING, RESULT, SAID, ASKED, ASKED, tools=TOOLS)
    assert all(text in prompt for text in ("Be brief.", "Its height", "pier", "2.04", "Two metres."))
    assert prompt.count("How high?") == 3


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_call_as_the_template_writes_it_is_read_and_passes_the_grammar(name):
    (parser, thought, end), template = WITH_CALLS[name], template_of(name)
    body = ChatBody(messages=[ASKED], tools=TOOLS, tool_choice="required")
    conversation, prompt = body.render(template, SETTINGS)
    plan = plan_reply(body, conversation, prompt, template, SETTINGS)
    assert (plan.calls.format.parser, plan.thought) == (parser, thought)

    calling = CALLING | {"reasoning": None} if thought == "none" else CALLING
    later = prompt_of(template, ASKED, calling, RESULT, tools=TOOLS)
    assert later.startswith(prompt)
    reply = later.removeprefix(prompt).partition(end)[0]
    assert parsed(plan, [reply]) == (calling["reasoning"] or "", "", [("tide", ARGUMENTS)])
    assert allowed(matcher_of(plan), [reply, reply.replace("2", "2.5")]) == [reply]
