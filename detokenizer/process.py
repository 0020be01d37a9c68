"""The detokenizer's process."""

import signal
from pathlib import Path

from samebit.detokenizer.detokenizer import Detokenizer
from samebit.processes.child import join_parent
from samebit.processes.heartbeat import BEAT_SECONDS, Heartbeat
from samebit.processes.ipc import IpcLink
from samebit.protocol.messages import ToDetokenizer


def main() -> None:
    # Even if it has been stopped, it has to wake up to remove the sockets.
    link: IpcLink[ToDetokenizer] = IpcLink.of("detokenizer", Path(join_parent(signal.SIGCONT).socket_folder))
    detokenizer, beat = Detokenizer(), Heartbeat("detokenizer", link.send)
    while True:
        # A frame at a time, since the chunks of a whole backlog would not fit the CPU's cache.
        link.send(detokenizer.step(link.receive_frame(BEAT_SECONDS)))
        beat()


if __name__ == "__main__":
    main()
