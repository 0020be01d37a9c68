"""A transformers model whose logprobs equal the server's, bit for bit (docs/training.md)."""

from samebit.training.attachment import attach, detach
from samebit.training.logprobs import sequence_logprobs, token_logprobs
from samebit.training.sync.send import send_weights

__all__ = ["attach", "detach", "send_weights", "sequence_logprobs", "token_logprobs"]
