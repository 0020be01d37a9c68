"""The size of a response, in entries: its tokens and their alternatives."""

from collections.abc import Sequence

from samebit.base.generation import GenerationParams, TokenResult

RESPONSE_ENTRIES = "the number of tokens and alternatives in the response, with each choice's prompt,"
_ROUTE_ENTRIES = 8  # one position's routed experts take about as much room in a response


def prompt_entries(params: GenerationParams, tokens: int) -> int:
    scored = 0 if params.prompt_logprobs is None else max(0, tokens - params.prompt_logprobs_start)
    start = params.routed_experts_prompt_start
    routed = max(0, tokens - start) if params.return_routed_experts and start >= 0 else 0
    alternatives = scored * ((params.prompt_logprobs or 0) + len(params.listed_tokens))
    return tokens + alternatives + sum(map(len, params.prompt_listed_tokens)) + routed * _ROUTE_ENTRIES


def token_entries(params: GenerationParams) -> int:
    """Of each output token, without its sampling mask."""
    routes = _ROUTE_ENTRIES if params.return_routed_experts else 0
    return 1 + (params.logprobs or 0) + len(params.listed_tokens) + routes


def known_entries(params: GenerationParams, prompt: Sequence[int], resumed: Sequence[int]) -> int:
    """Of one choice. The rest of the context is seldom used up, so that is counted as it comes."""
    to_come = max(0, (params.max_tokens or 0) - len(resumed))
    return prompt_entries(params, len(prompt)) + len(resumed) + to_come * token_entries(params)


def mask_entries(results: Sequence[TokenResult]) -> int:
    """These are known only as they come."""
    return sum(len(result.support.tokens) for result in results if result.support)
