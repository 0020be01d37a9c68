"""A trainer's tensors as the messages that carry them to the scheduler."""

import contextlib
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from samebit.base.errors import InvalidRequest, Unavailable
from samebit.protocol.commands import Action, ForgetTensors, Tensor, UpdateFromTensors
from samebit.protocol.weight_versions import checked_version

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
_BUCKET_BYTES = 16 << 20  # a message is copied several times on its way


@contextlib.contextmanager
def update(
    named_tensors: NamedTensors, version: str | int | None, post: Callable[[Action], object]
) -> Iterator[Iterator[UpdateFromTensors]]:
    """Yields the buckets to send, one after the other. If the block fails, the scheduler is told to forget them."""
    key, named = uuid.uuid4().hex, None if version is None else checked_version(version)
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    try:
        yield _buckets(key, pairs, named)
    except BaseException:
        with contextlib.suppress(Unavailable):
            post(ForgetTensors(key))
        raise


def _buckets(key: str, pairs: Iterable[tuple[str, Any]], version: str | None) -> Iterator[UpdateFromTensors]:
    bucket: list[Tensor] = []
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise InvalidRequest(
                "named_tensors must be a dict, or pairs of a name and a tensor as from named_parameters()"
            )
        bucket.append(_copied(*pair))
        if sum(len(tensor.data) for tensor in bucket) >= _BUCKET_BYTES:
            yield UpdateFromTensors(key, tuple(bucket), last=False)
            bucket = []
    yield UpdateFromTensors(key, tuple(bucket), True, version)


def _copied(name: str, tensor: Any) -> Tensor:
    if hasattr(tensor, "full_tensor"):
        raise InvalidRequest(f"{name} is sharded; gather it with full_tensor() on every rank")
    if hasattr(tensor, "detach"):
        import torch  # the caller has it already

        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return Tensor(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)
    if not hasattr(tensor, "__array_interface__"):
        raise InvalidRequest(f"{name} is a {type(tensor).__name__}, not a torch tensor or a NumPy array")
    return Tensor(name, str(tensor.dtype), tensor.shape, tensor.tobytes())
