"""Small chat templates, each with the habits of one family of models."""

# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars)

_TOOLS = "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
_OPENING = "{% if add_generation_prompt %}assistant:{% endif %}"


def turns(body, before=_TOOLS, after=_OPENING):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + after


def each_call(body):
    return "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + body + "{% endfor %}"


def nine(name):
    return "{% if " + name + " | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"


# Like SmolLM2's: any role and its content, and nothing else.
BARE = turns("{{ m.role + ':' + m.content }};", before="")

# Like Gemma's: it trims, has no system role, and wants the two others to alternate.
ALTERNATING = turns(
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ m.role }}:{{ m.content | trim }};",
    before="",
)

# Like Gemma 3's and Mixtral's: the same, after a system message at the start.
SYSTEM_FIRST = (
    "{% if messages[0].role == 'system' %}{{ messages[0].content }}|{% set messages = messages[1:] %}{% endif %}"
    + ALTERNATING
)

# Like Qwen3's: the thoughts since the last question are kept, and the last turn has one even if it is empty.
THINKING = turns(
    "{{ m.role }}:{% set inline, tag, text = m.content.rpartition('</think>') %}"
    "{% set thought = m.reasoning_content or inline.replace('<think>', '').strip() %}"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role')"
    " and (thought or loop.last) %}{{ '<think>\\n' + thought + '\\n</think>\\n\\n' }}{% endif %}{{ text.lstrip() }}"
    + each_call("{{ '<tool_call>\\n' + f | tojson + '\\n</tool_call>' }}")
    + ";",
    after=_OPENING
    + "{% if add_generation_prompt and enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}",
)

# Like Llama 3's: one call a turn, and no text beside it.
ONE_CALL = turns(
    "{{ m.role }}:{% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
    + each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    + "{% else %}{{ m.content | trim }}{% endif %};"
)


def _mistral(calls):
    """Short ids, no text beside calls, other turns that alternate, and a system message only in a final question."""
    return turns(
        "{% if m.tool_calls %}" + each_call(nine("c.id")) + calls + ";"
        "{% elif m.role == 'tool' %}" + nine("m.tool_call_id") + "tool {{ m.tool_call_id }}:{{ m.content }};"
        "{% elif m.role != 'system' %}"
        "{% if m.role == seen.last %}{{ raise_exception('roles must alternate') }}{% endif %}"
        "{% set seen.last = m.role %}{{ m.role }}:"
        "{{ messages[0].content + '|' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{{ m.content }};{% endif %}",
        before=_TOOLS + "{% set seen = namespace(last='assistant') %}",
    )


MISTRAL_LIST = _mistral("[TOOL_CALLS][" + each_call("{{ dict(f, id=c.id) | tojson }}{{ ', ' if not loop.last }}") + "]")
MISTRAL_ARGS = _mistral(each_call("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"))

CALLS, CALL, SEP = "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"
END_CALL, END_CALLS = "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"

# Like DeepSeek R1's: no tools listed, calls only where content is null and with one opening for all turns,
# arguments as text, thoughts cut out, and a reply that always begins inside one.
R1 = turns(
    "{{ m.role }}:{% if m.content is none %}{{ '" + CALLS + "' if not seen.calls }}{% set seen.calls = true %}"
    + each_call(
        "{{ '\\n' if not loop.first }}" + CALL + "{{ c.type + '" + SEP + "' + f.name }}"
        "{{ '\\n```json\\n' + f.arguments + '\\n```' }}" + END_CALL
    )
    + END_CALLS + "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %};",
    before="{% set seen = namespace(calls=false) %}",
    after="{{ 'assistant:<think>\\n' if add_generation_prompt }}",
)  # fmt: skip

# Like DeepSeek V3.1's: the switch is called `thinking`, and an answer follows a closing tag alone.
V31 = turns(
    "{{ m.role }}:{{ '</think>' if m.role == 'assistant' }}{{ m.content.split('</think>')[-1] }}"
    "{% if m.tool_calls %}" + CALLS + each_call(CALL + "{{ f.name + '" + SEP + "' + f.arguments }}" + END_CALL)
    + END_CALLS + "{% endif %};",
    before="",
    after="{{ 'assistant:' + ('<think>' if thinking else '</think>') if add_generation_prompt }}",
)  # fmt: skip


def _each_argument(body):
    return "{% for key, value in f.arguments.items() %}" + body + "{% endfor %}"


# Like Qwen3-Coder's: each argument between tags, and Python's words for what is no list or object.
QWEN_XML = turns(
    "{{ m.role }}:{{ m.content | trim }}{{ '\\n\\n' if m.content and m.tool_calls }}"
    + each_call(
        "{{ '\\n' if not loop.first }}{{ '<tool_call>\\n<function=' + f.name + '>\\n' }}"
        + _each_argument(
            "{% set text = value | tojson if value is iterable and value is not string else value %}"
            "{{ '<parameter=' ~ key ~ '>\\n' ~ text ~ '\\n</parameter>\\n' }}"
        )
        + "{{ '</function>\\n</tool_call>' }}"
    )
    + ";"
)


def _glm(gap):
    """GLM-4.5 has a newline between all parts, even ahead of the thought, and GLM-4.7 has none."""
    return turns(
        "{{ m.role }}:{% if m.role == 'assistant' %}{{ gap }}<think>{{ m.reasoning_content }}</think>"
        "{{ gap if m.content }}{% endif %}{{ m.content | trim }}"
        + each_call(
            "{{ gap }}<tool_call>{{ f.name + gap }}"
            + _each_argument(
                "<arg_key>{{ key }}</arg_key>{{ gap }}"
                "<arg_value>{{ value if value is string else value | tojson }}</arg_value>{{ gap }}"
            )
            + "</tool_call>"
        )
        + ";",
        before=_TOOLS + "{% set gap = '" + gap + "' %}",
    )


GLM45, GLM47 = _glm("\\n"), _glm("")

# Like OLMo 3's: calls in Python's syntax, with JSON values.
OLMO3 = turns(
    "{{ m.role }}:{{ m.content }}{% if m.tool_calls %}<function_calls>"
    + each_call(
        "{{ f.name }}({% for key, value in f.arguments.items() %}{{ key }}={{ value | tojson }}"
        "{{ ', ' if not loop.last }}{% endfor %}){{ '\\n' if not loop.last }}"
    )
    + "</function_calls>{% endif %};"
)

# Like Granite 3's: it writes no calls, and only tells the model how to.
GRANITE = turns("{{ m.role + ':' + m.content }};", before=_TOOLS + "{{ 'Use <|tool_call|>.' if tools }}")

# Like gpt-oss's: tools that need a description, a turn's first call alone, the text beside it taken for its thought,
# and thoughts only until there is an answer.
HARMONY = turns(
    "{% set later = messages[loop.index:] | selectattr('role', '==', 'assistant') %}"
    "{% set answered = later | rejectattr('tool_calls') | list %}"
    "{% if '<|channel|>analysis<|message|>' in m.content or m.tool_calls and m.content and m.thinking %}"
    "{{ raise_exception('a thought goes in thinking') }}{% endif %}"
    "{% set thought = not answered and (m.thinking or m.content) if m.tool_calls else loop.last and m.thinking %}"
    "{% if thought %}<|start|>assistant<|channel|>analysis<|message|>{{ thought }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% elif loop.first or m.role in ('user', 'tool') %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}",
    before="<|start|>developer<|message|>{{ reasoning_effort or 'medium' }}"
    "{% for tool in tools or [] %}({{ tool.function.name + tool.function.description }}){% endfor %}<|end|>",
    after="{{ '<|start|>assistant' if add_generation_prompt }}",
)

FAMILIES = {
    "bare": BARE,
    "alternating": ALTERNATING,
    "thinking": THINKING,
    "one call": ONE_CALL,
    "mistral list": MISTRAL_LIST,
    "mistral args": MISTRAL_ARGS,
    "r1": R1,
    "v3.1": V31,
    "qwen xml": QWEN_XML,
    "granite": GRANITE,
    "olmo3": OLMO3,
}
