"""The log, and faults of our own that one request runs into. That request fails, and the log says where."""

import logging
import traceback

_log = logging.getLogger(__name__)


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("samebit: %(message)s"))
    logging.getLogger("samebit").addHandler(handler)
    logging.getLogger("samebit").setLevel(logging.INFO)


def reraise_unless_fault(error: BaseException) -> None:
    """For `except BaseException`. A panic in a Rust library is no Exception, and has no class that can be imported."""
    if not (isinstance(error, Exception) or type(error).__name__ == "PanicException"):
        raise error


def log_fault(error: BaseException) -> str:
    """Returns what the client is told. The exception's message stays out of the log, since it may quote a prompt."""
    reraise_unless_fault(error)
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("a request failed. Traceback (most recent call last):\n%s%s", frames, type(error).__name__)
    return "internal error; the server's log has the cause"
