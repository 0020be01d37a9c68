"""What the routers of a mixture of experts did in one forward pass."""

import torch
from torch import Tensor

from samebit.training.autograd.experts import Routes
from samebit.training.sequences import Sequences, padded


class RouterOutputs:
    """Each layer's routes for all rows, in the forms that trainers ask for. Padding has zeros."""

    def __init__(self, sequences: Sequences, layers: int) -> None:
        self._routes: dict[int, Routes] = {}  # by layer
        self._layers = layers
        self._real = sequences.rows >= 0
        self._rows = sequences.rows[self._real]
        self._needs_gradient, self._lacks_gradient = torch.is_grad_enabled(), False

    def add(self, number: int, routes: Routes) -> None:
        self._routes[number] = routes
        self._lacks_gradient |= self._needs_gradient and not torch.is_grad_enabled()

    def experts(self) -> Tensor:
        """[batch, length, layers, top_k]. A dense layer has zeros, as on the server."""
        sparse = torch.stack([one.experts for one in self._routes.values()], dim=1)[self._rows]
        experts = sparse.new_zeros(len(sparse), self._layers, sparse.shape[2])
        experts[:, list(self._routes)] = sparse
        return padded(experts, self._real)

    def logits(self) -> tuple[Tensor, ...]:
        """[batch * length, experts] for each sparse layer, as in transformers."""
        return tuple(padded(logits[self._rows], self._real.flatten()) for logits in self._logits())

    def aux_loss(self) -> Tensor:
        """Switch Transformer's load-balancing loss, over the tokens of all layers together, as in transformers."""
        probabilities = torch.cat(self._logits()).softmax(-1)
        rows, count = probabilities.shape
        chosen = torch.cat([one.experts for one in self._routes.values()]).flatten().bincount(minlength=count)
        return count * (chosen / rows * probabilities.mean(0)).sum()

    def _logits(self) -> list[Tensor]:
        if self._lacks_gradient:
            raise ValueError("reentrant checkpointing would leave router logits no gradient; pass use_reentrant=False")
        return [one.logits for one in self._routes.values()]
