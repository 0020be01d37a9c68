"""The many ways to store one tensor."""

import numpy as np
import pytest
import torch

from samebit.weights.spellings import BadShape, Spellings

EXPERTS = "layers.0.mlp.experts"


@pytest.mark.parametrize("array", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("turned", [False, True])
def test_fused_experts_split_into_views(array, turned):
    spellings = Spellings(experts=3, transposed=turned, interleaved=turned)
    gate, up = np.arange(120.0).reshape(2, 3, 4, 5)
    fused = np.stack([gate, up], axis=2 if turned else 1).reshape(3, 8, 5)
    stored = {
        "gate_up_proj": fused.swapaxes(1, 2) if turned else fused,
        "gate_up_proj_bias": fused[..., 0],
        "down_proj": up.swapaxes(1, 2) if turned else up,
        "down_proj_bias": up[..., 0],
    }
    found = {}
    for name, tensor in stored.items():
        views = spellings.views(f"model.{EXPERTS}.{name}", array(tensor))
        assert spellings.shapes(f"{EXPERTS}.{name}", tensor.shape) == {key: one.shape for key, one in views.items()}
        assert all(np.shares_memory(np.asarray(view), tensor) for view in views.values())
        found |= {key: view.tolist() for key, view in views.items()}
    assert found == {
        f"{EXPERTS}.{number}.{projection}_proj.{kind}": values.tolist()
        for projection, stack in {"gate": gate, "up": up, "down": up}.items()
        for number, matrix in enumerate(stack)
        for kind, values in {"weight": matrix, "bias": matrix[:, 0]}.items()
    }


def test_the_gradient_of_all_experts_is_gathered_in_one_step():
    fused = torch.zeros(3, 4, 5, requires_grad=True)
    views = list(Spellings(experts=3).views(f"{EXPERTS}.down_proj", fused).values())
    assert len({view.grad_fn for view in views}) == 1
    sum(number * view.sum() for number, view in enumerate(views)).backward()
    assert fused.grad[:, 0, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("shape", [(2, 4, 5), (10**9, 0, 0), (3, 20), ()])
def test_a_fused_tensor_must_hold_all_experts(shape):
    with pytest.raises(BadShape, match=f"model.{EXPERTS}.down_proj has shape .* all 3 experts"):
        Spellings(experts=3).shapes(f"model.{EXPERTS}.down_proj", shape)
