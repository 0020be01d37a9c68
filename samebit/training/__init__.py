"""A transformers model whose logprobs equal the server's, bit for bit (docs/training.md)."""

from samebit.training.attachment import attach, detach
from samebit.training.logprobs import sequence_logprobs, token_logprobs

__all__ = ["attach", "detach", "sequence_logprobs", "token_logprobs"]
