"""The sampler: from rows of logits to drawn tokens and their logprobs."""
