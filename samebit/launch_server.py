"""The `launch_server` command."""

import logging
import os
import signal
from collections.abc import Sequence
from typing import NoReturn

from samebit.base.errors import FatalError
from samebit.cli.flags import parse_flags
from samebit.processes.log import log_to_stderr
from samebit.processes.standard_streams import open_closed_streams

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Serves until Ctrl-C or SIGTERM, then ends the process. If the server fails, one line says why."""
    open_closed_streams()
    # Until the event loop takes the signals there is nothing to clean up, and a download may be deep in native code.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getpid() == 1:  # in a container, where the system drops the signals that have no handler
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda number, _: os._exit(128 + number))
    settings, keys = parse_flags(argv)
    from samebit.cli.heap_trim import share_one_heap  # here like the next, so that --help and a bad flag answer at once

    share_one_heap()
    log = log_to_stderr(settings, in_background=True)
    from samebit.cli.serve import serve

    status = 0
    try:
        serve(settings, keys)
    except FatalError as error:
        logging.getLogger("samebit").critical("%s", error)
        status = 1
    log.close()
    os._exit(status)  # the children are gone; a normal exit would wait for a thread that still loads the tokenizer


if __name__ == "__main__":
    main()
