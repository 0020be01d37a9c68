"""Checks the outputs so far that a request brings, from which its choices go on."""

from collections.abc import Collection

from samebit.base.errors import InvalidRequest
from samebit.base.generation import RESUME_FIELD, GenerationParams
from samebit.tokenizer_manager.request import check_token_ids


def one_for_each(outputs: tuple[tuple[int, ...], ...], prompts: int) -> tuple[tuple[int, ...], ...]:
    """If none are given, each prompt's is empty."""
    if outputs and len(outputs) != prompts:
        needs = f"one list of ids for each prompt, so {prompts} and not {len(outputs)}"
        raise InvalidRequest(f"{RESUME_FIELD} needs {needs}", RESUME_FIELD)
    return outputs or ((),) * prompts


def check_output(
    output: tuple[int, ...], params: GenerationParams, end_tokens: Collection[int], vocab_size: int
) -> None:
    """A grammar is left to its worker, and stop strings to the detokenizer."""
    if not output:
        return
    assert params.max_tokens is not None
    if len(output) >= params.max_tokens:
        raise _ended(f"it has {len(output)} tokens, and max_tokens allows {params.max_tokens} in all")
    check_token_ids(RESUME_FIELD, (min(output), max(output)), vocab_size)
    if found := set(output).intersection(end_tokens):
        raise _ended(f"it has the end token {min(found)}")


def _ended(fact: str) -> InvalidRequest:
    return InvalidRequest(f"{RESUME_FIELD} is an output that has already ended: {fact}", RESUME_FIELD)
