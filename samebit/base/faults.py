"""Faults of our own that one request runs into. That request fails, and the log says where."""

import logging
import traceback

_log = logging.getLogger(__name__)


def is_panic(error: BaseException) -> bool:
    """A panic in a Rust library is no Exception, and has no class to import."""
    return type(error).__name__ == "PanicException"


def log_fault(error: BaseException, subject: str = "a request") -> str:
    """Returns what the client is told. The exception's message stays out of the log, since it may quote a prompt.

    It is for `except BaseException`, for the sake of panics. What is no fault, such as a cancellation, is raised again.
    """
    if not (isinstance(error, Exception) or is_panic(error)):
        raise error
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("%s failed. Traceback (most recent call last):\n%s%s", subject, frames, type(error).__name__)
    return "internal error; the server's log has the cause"
