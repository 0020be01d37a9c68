"""OLMo 3's tool calls, whose arguments are in Python's call syntax."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebit.base.errors import InvalidRequest
from samebit.frontend.chat_markup.plan import Calls, Function, ReplyPlan
from samebit.text.markup.formats import OLMO3

from support.replies import allowed, matcher_of, parsed

WHOLE = {"type": "integer"}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("""a()[]{},='"\\\n€"""),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.text("a)'", max_size=2), values, max_size=2),
    max_leaves=3,
)


def plan(schema=None):
    return ReplyPlan("none", Calls(OLMO3, [Function("tide", schema)], required=True, several=True))


def call(arguments):
    return f"<function_calls>tide({arguments})</function_calls>"


def read(text):
    _, content, calls = parsed(plan(), [text])
    assert parsed(plan(), [*text]) == ("", content, calls)
    return content, [json.loads(arguments) for _, arguments in calls]


@given(VALUES, st.sampled_from([json.dumps, repr]))
def test_a_value_is_read_as_json_or_as_python_writes_it(value, write):
    assert read(call(f"from={write(value)},\n max-days = 7,")) == ("", [{"from": value, "max-days": 7}])


@pytest.mark.parametrize("arguments", ["7", "a", "a=", "=7", "a=b", "a=f(1)", "a='b", "a={1}", "a=[1", ",", "a b=1"])
def test_what_is_no_call_stays_text(arguments):
    assert read(call(arguments)) == (call(arguments), [])


def test_a_call_that_is_cut_off_stays_text():
    text = call('a=")", b=[1]')
    for end in range(1, text.rindex(")") + 1):
        assert read(text[:end]) == (text[:end], [])


@pytest.mark.parametrize("others", [False, WHOLE])
@pytest.mark.parametrize("required", ["", "a", "b", "ac"])
def test_the_grammar_allows_just_the_arguments_that_fit_the_schema_in_its_order(required, others):
    properties = {"a": WHOLE, "b": {"$ref": "#/$defs/whole"}, "never": False, "c": WHOLE}
    schema = {"properties": properties, "required": [*required], "additionalProperties": others}
    orders = [keys for count in range(5) for keys in itertools.combinations("abcx", count)]
    texts = {keys: call(", ".join(f"{key}=12" for key in keys)) for keys in orders}
    fitting = [texts[keys] for keys in orders if {*required} <= {*keys} and (others or "x" not in keys)]
    wrong = ["a=1, b=1, c=1, ", "a=1, b=1.5, c=1", "b=1, a=1, c=1", "a=1, b=1, c=1, never=1", "a=1, b=1, c=1, x=[]"]
    matcher = matcher_of(plan(schema | {"$defs": {"whole": WHOLE}}))
    assert allowed(matcher, [*texts.values(), *map(call, wrong)]) == fitting


def test_a_tool_without_parameters_takes_none():
    assert allowed(matcher_of(plan()), [call(""), call("a=1")]) == [call("")]


@pytest.mark.parametrize(
    ("schema", "says"), [({"properties": {"a=": True}}, "'a='"), ({"minProperties": 1}, "minProp")]
)
def test_a_schema_that_cannot_be_forced_is_refused_by_name(schema, says):
    with pytest.raises(InvalidRequest, match=f"tools.tide .*{says}"):
        matcher_of(plan(schema))
