"""A position's logprobs as vLLM lists them: the token itself, then the best others, each with its rank."""

from collections.abc import Iterator

from samebit.base.generation import Pick


def ranked(pick: Pick, alternatives: int | None = None) -> Iterator[tuple[int, float, int]]:
    """(token, logprob, rank), for the token and the first so many alternatives. No token comes twice."""
    assert pick.logprob is not None
    yield pick.token, pick.logprob, pick.rank
    for rank, (token, logprob) in enumerate(pick.alternatives[:alternatives], start=1):
        if token != pick.token:
            yield token, logprob, rank
