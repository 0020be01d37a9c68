"""The most that one request may ask for. Each field is a flag of launch_server, whose help is its description."""

from typing import Annotated

import msgspec
from msgspec import Meta

from samebit.base.errors import InvalidRequest

_MOST = 2**63 - 1


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """The bounds on one request's size."""

    max_body_bytes: Annotated[int, Meta(ge=1, le=_MOST, description="a request's size")] = 64 << 20
    max_json_depth: Annotated[int, Meta(ge=8, le=200, description="levels of nesting in a body")] = 128
    max_json_items: Annotated[int, Meta(ge=8, le=_MOST, description="lists, objects and strings in a body")] = 2**19
    max_prompts: Annotated[int, Meta(ge=1, le=2**20, description="prompts in a request")] = 16384
    max_text_length: Annotated[
        int, Meta(ge=1, le=_MOST, description="characters in a text to tokenize, or ids in one list")
    ] = 2**22
    max_choices: Annotated[int, Meta(ge=1, le=2**20, description="n times the number of prompts")] = 16384
    max_logprobs: Annotated[int, Meta(ge=0, le=4096, description="alternatives per token")] = 20
    max_response_entries: Annotated[
        int, Meta(ge=1, le=_MOST, description="tokens and alternatives, over all choices and their prompts")
    ] = 2**25
    max_stop_strings: Annotated[int, Meta(ge=0, le=4096, description="stop strings in a request")] = 64
    max_stop_length: Annotated[int, Meta(ge=1, le=2**16, description="characters in a stop string or bad word")] = 1024
    max_list_items: Annotated[
        int, Meta(ge=0, le=2**20, description="entries in stop_token_ids, token_ids_logprob or bad_words")
    ] = 1024
    max_grammar_bytes: Annotated[int, Meta(ge=1, le=_MOST, description="a schema's or grammar's size")] = 512 << 10
    max_grammar_ms: Annotated[
        int, Meta(ge=1, le=2**31, description="a grammar's CPU time, to compile and for each token")
    ] = 1000
    max_grammar_memory: Annotated[
        int, Meta(ge=8 << 20, le=2**40, description="bytes that a grammar takes, to compile and to follow")
    ] = 128 << 20

    def check(self, limit: str, value: int, subject: str, param: str | None = None) -> None:
        if value > getattr(self, limit):
            raise InvalidRequest(self.refusal(limit, f"{subject} is {value}"), param)

    def refusal(self, limit: str, fact: str) -> str:
        return f"{fact}, and the limit is {getattr(self, limit)} ({flag(limit)})"


def flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"
