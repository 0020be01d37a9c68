"""A kernel with the gradient of its formula, for the operations that are cheap to compute again."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from samebit.kernels.interface import Array


def differentiable(kernel: Callable[..., Array], formula: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """kernel(*inputs). The backward pass is that of `formula`, in float32, at the same inputs."""
    return cast(Tensor, _ByFormula.apply(kernel, formula, *inputs))


def backward_pass(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a Function's backward. It chooses its own types, even if its caller is inside autocast."""

    @functools.wraps(function)
    def without_autocast(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():  # once_differentiable would often leave the second derivatives out, with no error
            raise ValueError("samebit's gradients have no gradients of their own, so create_graph must be False")
        with torch.autocast(gradient.device.type, enabled=False):
            return function(ctx, gradient)

    return without_autocast


class _ByFormula(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Array], formula: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        return torch.as_tensor(kernel(*inputs))

    @staticmethod
    @backward_pass
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        inputs = [
            x if x is None else x.detach().float().requires_grad_(needs)
            for x, needs in zip(ctx.saved_tensors, needed, strict=True)
        ]
        with torch.enable_grad():
            y = ctx.formula(*inputs)
        y.backward(gradient)
        return None, None, *(x if x is None else x.grad for x in inputs)
