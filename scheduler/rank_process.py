"""The process of each rank but the first, which is the scheduler's."""

import gc
import signal
import sys
from pathlib import Path

from samebit.processes.child import join_parent
from samebit.processes.ipc import NEXT, IpcLink
from samebit.scheduler.runner.rank_sync import Order, follow, inbox_of
from samebit.scheduler.startup import reporting_rank, reporting_startup, start_runner


def main(rank: int) -> None:
    child_config = join_parent(signal.SIGKILL)
    link: IpcLink[Order] = IpcLink(Path(child_config.socket_folder), inbox_of(rank), Order, NEXT["scheduler"])
    with reporting_startup(link.send, rank, child_config.settings):
        shard = start_runner(child_config, rank).shard
    gc.freeze()
    with reporting_rank(link.send, rank, Exception):
        follow(shard, link)


if __name__ == "__main__":
    main(int(sys.argv[1]))
