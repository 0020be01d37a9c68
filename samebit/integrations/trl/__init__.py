"""TRL's GRPOTrainer on samebit's rollouts, with logprobs that equal the sampled ones (docs/trl.md)."""

from samebit.integrations.trl.trainer import use_samebit

__all__ = ["use_samebit"]
