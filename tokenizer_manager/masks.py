"""Checks what a request says of sampling masks, and of the ids to report at each position of its prompt."""

import array
from collections.abc import Sequence

from msgspec.structs import replace

from samebit.base.errors import InvalidRequest
from samebit.base.generation import GenerationParams, truncates
from samebit.config.settings import Settings
from samebit.tokenizer_manager.request import Request, check_token_ids

_MASKS, _ROWS = "prompt_sampling_mask", "prompt_logprob_token_ids"
_MOST_IDS_AT_ONCE = 1 << 27  # one step draws for all of a prompt's choices, before any mask can be counted
_Prompts = Sequence[Sequence[int]]


def with_masks(
    params: GenerationParams, request: Request, prompts: _Prompts, vocab_size: int, settings: Settings
) -> GenerationParams:
    return replace(
        params,
        return_sampling_mask=_returns_mask(params, request, vocab_size, settings),
        prompt_supports=_supports(params, request.prompt_masks, prompts, vocab_size, settings),
        prompt_listed_tokens=_listed(params, request, prompts, vocab_size, settings),
    )


def _returns_mask(params: GenerationParams, request: Request, vocab: int, settings: Settings) -> bool:
    narrows = bool(truncates(params) or params.allowed_token_ids or request.grammar or params.max_tokens == 0)
    if params.return_sampling_mask and not narrows:
        raise InvalidRequest(
            "return_sampling_mask needs top_k, top_p, min_p, allowed_token_ids, a grammar or a temperature of 0; "
            "without them each mask is the whole vocabulary",
            "return_sampling_mask",
        )
    asked = settings.return_sampling_mask if params.return_sampling_mask is None else params.return_sampling_mask
    if asked and narrows and params.n > (most := _MOST_IDS_AT_ONCE // (params.top_k or vocab)):
        raise InvalidRequest(f"with sampling masks, n may be at most {most}; a small top_k allows more", "n")
    return asked and narrows


def _supports(
    params: GenerationParams, masks: Sequence[Sequence[int] | None], prompts: _Prompts, vocab: int, settings: Settings
) -> tuple[bytes, ...]:
    if not masks:
        return ()
    if params.prompt_logprobs is None:
        raise InvalidRequest(f"{_MASKS} is for scoring, so ask for the prompt's logprobs too", _MASKS)
    if len(masks) > (shortest := min(map(len, prompts))):
        raise InvalidRequest(f"{_MASKS} has {len(masks)} entries, but the prompt has {shortest} tokens", _MASKS)
    settings.check("max_response_entries", sum(len(mask or ()) for mask in masks), f"the number of ids in {_MASKS}")
    for number, mask in enumerate(masks):
        if mask:
            check_token_ids(_MASKS, (min(mask), max(mask)), vocab)
            if lacking := {prompt[number - len(masks)] for prompt in prompts}.difference(mask):
                raise InvalidRequest(
                    f"entry {number} of {_MASKS} lacks its own token, {min(lacking)}. "
                    "The entries belong to the prompt's last tokens",
                    _MASKS,
                )
    return tuple(array.array("i", mask or ()).tobytes() for mask in masks)


def _listed(
    params: GenerationParams, request: Request, prompts: _Prompts, vocab: int, settings: Settings
) -> tuple[tuple[int, ...], ...]:
    if (rows := request.listed_rows) is None:
        return ()
    for prompt in prompts:
        if len(rows) != (scored := max(0, len(prompt) - params.prompt_logprobs_start - 1)):
            raise InvalidRequest(
                f"{_ROWS} has {len(rows)} rows, and needs {scored}: one for each of the prompt's "
                f"{len(prompt)} tokens after position {params.prompt_logprobs_start}",
                _ROWS,
            )
    longest = max([request.listed_width, *map(len, rows)])
    settings.check("max_list_items", longest, f"the length of a row of {_ROWS}", _ROWS)
    table = f"the number of rows of {_ROWS} times the longest one's length"
    settings.check("max_response_entries", len(rows) * request.listed_width, table, _ROWS)
    for row in rows:
        check_token_ids(_ROWS, row, vocab)
    return tuple(map(tuple, rows))
