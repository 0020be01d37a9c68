"""Lets the code that moves data to and from a GPU run without one. No kernel can be launched under it."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda")
Tensor = torch.Tensor


class PretendCard(TorchFunctionMode):
    """Every tensor stays on the CPU, and its memory counts as the card's, as pinned or as pageable."""

    def __init__(self):
        super().__init__()
        self.copies = set()  # between the card and the host, as (from, to)
        self._places = {}  # by address, with the storage so that no other gets that address

    def place_of(self, tensor):
        return self._places.get(tensor.untyped_storage().data_ptr(), ("pageable",))[0]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        first = next((leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)), None)
        on_card = first is not None and self.place_of(first) == "card"
        if function == Tensor.is_cuda.__get__:
            return on_card
        if function == Tensor.device.__get__:
            return CUDA if on_card else first.device
        if function is Tensor.pin_memory:
            return self._put(first.clone(), "pinned")
        if function in (Tensor.copy_, Tensor.__setitem__):
            self._note(args[-1], self.place_of(first))
            return function(*args, **kwargs)

        device = kwargs.pop("device", None)
        if function is Tensor.to and isinstance(args[1], torch.device):
            device, args = args[1], (first, "cpu", *args[2:])
        to_card = on_card if device is None else torch.device(device) == CUDA
        place = "pinned" if kwargs.pop("pin_memory", False) else "card" if to_card else "pageable"
        if function is Tensor.to and to_card != on_card:
            self._note(first, place)
            kwargs["copy"] = True
        result = function(*args, **kwargs)
        return self._put(result, place) if isinstance(result, Tensor) and place != "pageable" else result

    def _put(self, tensor, place):
        self._places[tensor.untyped_storage().data_ptr()] = place, tensor.untyped_storage()
        return tensor

    def _note(self, source, target):
        if isinstance(source, Tensor) and (self.place_of(source) == "card") != (target == "card"):
            self.copies.add((self.place_of(source), target))
