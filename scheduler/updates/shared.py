"""The tensors of an update from Python, which lie in memory that the caller shares."""

import mmap

import numpy as np

from samebit.base.errors import InvalidRequest
from samebit.processes.handover import take
from samebit.protocol.commands import UpdateFromTensors
from samebit.scheduler.updates.staging import Staging, numpy_dtype
from samebit.weights.parameters import Layout


def stage_tensors(update: UpdateFromTensors, layout: Layout) -> Staging:
    memory, staging = _mapped(update.address) if update.address else None, Staging(layout)
    staging.add(
        (one.name, np.ndarray(one.shape, numpy_dtype(one.dtype, one.name), memory or one.data, one.offset))
        for one in update.tensors
    )
    if not staging.tensors:
        raise InvalidRequest("the update has no tensors")
    staging.hasher.hashes()  # here, where no step has to wait for them
    return staging


def _mapped(address: str) -> mmap.mmap:
    try:
        with open(take(address), "rb") as file:
            return mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
    except OSError as error:
        raise InvalidRequest(f"cannot get the update's tensors from their sender: {error}") from None
