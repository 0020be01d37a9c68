"""The two ends of a model: its token embedding and its vocabulary head."""

import numpy as np

from samebit._model_config import ModelConfig
from samebit.kernels._interface import Kernels, Linear
from samebit.scheduler._checkpoint import Checkpoint

_HEAD = "lm_head.weight"


def embedding_and_head(name: str, config: ModelConfig, weights: Checkpoint, kernels: Kernels) -> tuple[Linear, Linear]:
    """Tied weights may be stored under either name or both. As in transformers, two that differ stay apart."""
    names = [name, _HEAD]
    if config.tied_embeddings:
        names = [stored for stored in names if stored in weights] or [name]
    tables = [weights.take(stored, config.vocab_size, config.hidden_size) for stored in names]
    embedding = kernels.linear(tables[0])
    same = len(tables) == 1 or np.array_equal(tables[0], tables[1])
    return embedding, embedding if same else kernels.linear(tables[-1])
