"""Sampling fields, and the text that they force out of any correct engine. Unless they say, `max_tokens` is 4."""

from .model import EOS, X, Y, Z

ONLY_X = {"logit_bias": {X: 100}}
_CLOSE = {"temperature": 0, "logit_bias": {X: 100, Y: 99}}
_ENDING = {"logit_bias": {EOS: 100, X: 70}}

SAMPLING = {
    "logit_bias": (ONLY_X, "XXXX"),
    "max_tokens": (ONLY_X | {"max_tokens": 2}, "XX"),
    "repetition_penalty": ({"temperature": 0, "logit_bias": {X: 100, Y: 80}, "repetition_penalty": 2}, "XYXX"),
    "frequency_penalty": ({"temperature": 0, "logit_bias": {X: 100, Y: 97}, "frequency_penalty": 2}, "XXYX"),
    "presence_penalty": (_CLOSE | {"presence_penalty": 2}, "XYXX"),
    **{
        name: (_CLOSE | {"temperature": 2, "seed": 1, "max_tokens": 32, name: value}, "X" * 32)
        for name, value in {"temperature": 0, "top_k": 1, "top_p": 0.1, "min_p": 0.99}.items()
    },
    "stop": (ONLY_X | {"stop": "XX"}, ""),
    "stop as a list": (ONLY_X | {"stop": ["Y", "XX"]}, ""),
    "stop_token_ids": (ONLY_X | {"stop_token_ids": [X]}, ""),
    "include_stop_str_in_output": (ONLY_X | {"stop": "XX", "include_stop_str_in_output": True}, "XX"),
    "min_tokens": (_ENDING | {"min_tokens": 2}, "XX"),
    "ignore_eos, skip_special_tokens": (_ENDING | {"ignore_eos": True, "skip_special_tokens": False}, "<eos>" * 4),
}

SCHEMA, REGEX, GRAMMAR = {"const": 7}, "Z{2}", 'root ::= "YZ"'
BRIEF = {"logit_bias": {EOS: 100, ord("}"): 70}}
_SPACIOUS = {"logit_bias": {EOS: 100, ord(" "): 75, ord("\t"): 50, ord("}"): 25}, "max_tokens": 2}

# /generate has none of these.
VLLM_SAMPLING = {
    "allowed_token_ids": ({"allowed_token_ids": [Z]}, "ZZZZ"),
    "bad_words": (_CLOSE | {"bad_words": ["X"]}, "YYYY"),
    "json": (BRIEF | {"structured_outputs": {"json": SCHEMA}}, "7"),
    "json as text": (BRIEF | {"structured_outputs": {"json": '{"const": 7}'}}, "7"),
    "regex": ({"structured_outputs": {"regex": REGEX}}, "ZZ"),
    "choice": ({"structured_outputs": {"choice": ["ZY"]}}, "ZY"),
    "grammar": ({"structured_outputs": {"grammar": GRAMMAR}}, "YZ"),
    "json_object": (_SPACIOUS | {"structured_outputs": {"json_object": True}}, "{ "),
    "disable_any_whitespace": (
        _SPACIOUS | {"structured_outputs": {"json_object": True, "disable_any_whitespace": True}},
        "{}",
    ),
    "whitespace_pattern": (
        _SPACIOUS | {"structured_outputs": {"json_object": True, "whitespace_pattern": "\t"}},
        "{\t",
    ),
}
