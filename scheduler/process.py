"""The scheduler's process: loads the model, then steps the scheduler."""

import gc
import signal
from pathlib import Path

from samebit.base.errors import FatalError
from samebit.multihost.address import Address
from samebit.multihost.transfer import ZmqTransport
from samebit.processes.child import ChildConfig, join_parent
from samebit.processes.heartbeat import BEAT_SECONDS, Heartbeat
from samebit.processes.ipc import IpcLink
from samebit.protocol.messages import ToScheduler
from samebit.scheduler.runner.rank_sync import OutOfStep, inbox_of
from samebit.scheduler.scheduler import Scheduler
from samebit.scheduler.startup import give_up, reporting_rank, reporting_startup, start_runner

_WORKER_POLL = 0.002  # seconds
_YOUNG_OBJECTS = 20_000  # more than a step makes and frees, so that no collection walks those


def main() -> None:
    child_config = join_parent(signal.SIGKILL)  # deep in a kernel, it could not notice by itself
    link: IpcLink[ToScheduler] = IpcLink.of("scheduler", Path(child_config.socket_folder))
    with reporting_startup(link.send, 0, settings := child_config.settings):
        runner = start_runner(child_config, rank=0)
    with reporting_rank(link.send, 0, OutOfStep):
        if settings.tp_size > 1:
            runner.lead([link.sender(inbox_of(rank)) for rank in range(1, settings.tp_size)])
        try:
            scheduler = Scheduler(runner, settings, transport=_transport(child_config, link))
        except FatalError as error:  # of an adapter, or of the transport's port
            give_up(link.send, str(error))
        gc.freeze()  # otherwise each full collection walks all that was imported
        gc.set_threshold(_YOUNG_OBJECTS)
        runner.heartbeat = beat = Heartbeat("scheduler", link.send)
        while True:
            beat()
            patience = 0 if scheduler.stepping else _WORKER_POLL if scheduler.awaits_workers else BEAT_SECONDS
            link.send(scheduler.step(link.receive(patience)))


def _transport(child_config: ChildConfig, link: IpcLink[ToScheduler]) -> ZmqTransport | None:
    if (replica := child_config.replica) is None:
        return None
    return ZmqTransport(
        Address(replica.host, replica.port), replica.secret, child_config.settings.peer_timeout, link.waker()
    )


if __name__ == "__main__":
    main()
