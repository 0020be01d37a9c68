"""A position's logprobs as vLLM lists them: the token itself, then the best others, each with its rank."""

from collections.abc import Iterator

from samebit.base.generation import TokenResult


def ranked(result: TokenResult, alternatives: int | None = None) -> Iterator[tuple[int, float, int]]:
    """(token, logprob, rank), for the token and the first so many alternatives. No token comes twice."""
    assert result.logprob is not None
    yield result.token, result.logprob, result.rank
    for rank, (token, logprob) in enumerate(result.best(alternatives), start=1):
        if token != result.token:
            yield token, logprob, rank
