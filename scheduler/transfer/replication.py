"""A replica's side of a fleet's two-phase commit: the changes that it has staged, and the tensors that it can give."""

import functools
from collections.abc import Generator, Mapping
from dataclasses import dataclass

import msgspec

from samebit.kernels.interface import Weights
from samebit.protocol.messages import Stage, State
from samebit.scheduler.adapters import Adapters, Loaded, Names, with_adapters
from samebit.scheduler.runner.interface import Runner
from samebit.scheduler.transfer.gathering import gather_adapters, gather_weights
from samebit.scheduler.transfer.interface import Frames, Transport
from samebit.scheduler.transfer.tensors import (
    GetAdapter,
    GetTensors,
    Listing,
    ListTensors,
    Source,
    adapter_frames,
    tensor_frames,
)
from samebit.scheduler.updates.job import Reader
from samebit.scheduler.updates.staging import Staging
from samebit.weights.adapter import Adapter


@dataclass(frozen=True)
class Change:
    """A state that is ready to be served, with all that it takes."""

    state: State
    names: Names
    staging: Staging | None  # the tensors that differ
    adapters: Mapping[str, Adapter]  # by digest: any that open requests may need after they have lost their name


class Replication:
    """What a replica has staged. It also keeps each tensor that it has swapped in, for replicas that join later.

    That costs up to one copy of the model in host memory. Packed layers cannot give a tensor back, and a trainer's
    folder may be gone by then.
    """

    def __init__(self, runner: Runner, adapters: Adapters, transport: Transport, seconds: float) -> None:
        self.staged: dict[int, Change] = {}  # by the number of the command
        self._updated: dict[str, Weights] = {}
        self._runner = runner
        self._adapters = adapters
        self._transport = transport
        self._seconds = seconds
        self._reader = Reader()

    def gather(self, order: Stage) -> Generator[None, None, Change]:
        """Beside the steps. Raises InvalidRequest if it cannot get just that state."""
        source = Source(self._transport, order.source, self._seconds) if order.source else None
        runner, own = self._runner, self._adapters
        staging = yield from self._reader.run(
            functools.partial(gather_weights, order, source, runner.layout, runner.fingerprinter)
        )
        adapters = yield from self._reader.run(
            functools.partial(gather_adapters, order, source, own.by_digest, own.rules(), staging)
        )
        names = {
            info.name: Loaded(adapters[info.digest], info.path, info.own_version)
            for info in order.state.adapters
            if info.digest in adapters
        }
        return Change(with_adapters(order.state, names), names, staging, own.by_digest | adapters)

    def commit(self, number: int | None) -> Change | None:
        """The change to serve. All others are dropped."""
        change, self.staged = None if number is None else self.staged[number], {}
        if change and change.staging:
            self._updated |= change.staging.tensors
        return change

    def answer(self, question: ListTensors | GetTensors | GetAdapter) -> Frames:
        """Nothing, if it has not got what is asked for."""
        if isinstance(question, GetAdapter):
            known = self._adapters.by_digest.copy()
            for change in self.staged.values():
                known |= {**change.adapters, **{one.adapter.digest: one.adapter for one in change.names.values()}}
            return adapter_frames(known[question.digest]) if question.digest in known else []
        for staging in None, *(change.staging for change in self.staged.values()):
            replaced = staging.hasher.hashes() if staging else {}
            if str(self._runner.fingerprinter.fingerprint(replaced)) == question.fingerprint:
                held = self._updated | (staging.tensors if staging else {})
                if isinstance(question, GetTensors):
                    return tensor_frames({name: held[name] for name in question.names if name in held})
                sizes = {name: tensor.nbytes for name, tensor in held.items()}
                return [msgspec.msgpack.encode(Listing({**self._runner.fingerprinter.hashes, **replaced}, sizes))]
        return []
