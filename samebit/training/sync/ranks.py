"""The trainer's processes that hold one policy, and that succeed or fail together."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

_Result = TypeVar("_Result")


class TrainerRanks:
    """Those of a process group, or without one this process alone."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank = group.rank() if group else 0
        self._group = group

    @classmethod
    def of(cls, policy: nn.Module) -> Self:
        for parameter in policy.parameters():
            if isinstance(parameter, DTensor):
                mesh = parameter.device_mesh
                return cls(mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD)
        groups = (module.process_group for module in policy.modules() if isinstance(module, DistributedDataParallel))
        return cls(next(groups, None))

    def together(self, work: Callable[[], _Result]) -> _Result:
        """Runs this rank's `work`. If that raises on any rank, this raises on all."""
        try:
            result = work()
        except Exception as error:
            self._exchange(str(error) or type(error).__name__)
            raise
        for rank, failure in enumerate(self._exchange(None)):
            if failure:
                raise RuntimeError(f"on rank {rank}: {failure}")
        return result

    def first(self, own: object) -> Any:
        """The first rank's value."""
        return self._exchange(own)[0]

    def _exchange(self, own: object) -> list[Any]:
        """As JSON, since torch's own way would unpickle it."""
        if self._group is None:
            return [own]
        device = "cpu" if "cpu:" in dist.get_backend_config(self._group) else "cuda"
        text = msgspec.json.encode(own)
        longest = torch.tensor([len(text)], device=device)
        dist.all_reduce(longest, dist.ReduceOp.MAX, self._group)
        padded = torch.tensor(list(text.ljust(int(longest))), dtype=torch.uint8, device=device)
        texts = [torch.empty_like(padded) for _ in range(self._group.size())]
        dist.all_gather(texts, padded, self._group)
        return [msgspec.json.decode(bytes(one.tolist())) for one in texts]
