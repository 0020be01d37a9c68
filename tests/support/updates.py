"""Updates to a scheduler in this process."""

import contextlib

from samebit.llm.weights import SharedTensors, pairs_in

from support.models import carry_out


def send(scheduler, tensors):
    """As `LLM.update_weights` does."""
    with contextlib.closing(SharedTensors("float32", None)) as shared:
        for name, tensor in pairs_in(tensors):
            shared.add(name, tensor)
        with shared.offered() as update:
            return carry_out(scheduler, update)
