"""The log: lines on standard error, as text or as JSON."""

import contextlib
import datetime
import json
import logging
import queue
from logging.handlers import QueueHandler, QueueListener

from samebit.config.settings import Settings

_MOST_WAITING = 10000  # lines
_CLOSING_SECONDS = 2

FIELDS = "fields"
"""In a record's `extra`: a dict that goes after the message, or into the JSON object."""


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={json.dumps(value)}" for name, value in getattr(record, FIELDS, {}).items())
        return f"samebit: {'error: ' if record.levelno == logging.CRITICAL else ''}{super().format(record)}{fields}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(head | getattr(record, FIELDS, {}))


class _NonBlockingHandler(QueueHandler):
    """Writes from a thread, since a pipe that nobody reads would otherwise stop every request."""

    def __init__(self) -> None:
        self._lines: queue.Queue[logging.LogRecord] = queue.Queue()
        super().__init__(self._lines)
        self._dropped = 0
        QueueListener(self._lines, _StandardError()).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _MOST_WAITING:
            self._dropped += 1
            return
        if self._dropped:
            setattr(record, FIELDS, getattr(record, FIELDS, {}) | {"dropped_before": self._dropped})
        self._dropped = 0
        super().emit(record)

    def close(self) -> None:
        """The listener's own `stop` would wait for ever for such a pipe."""
        with self._lines.all_tasks_done:
            self._lines.all_tasks_done.wait_for(lambda: not self._lines.unfinished_tasks, _CLOSING_SECONDS)
        super().close()


class _StandardError(logging.Handler):
    def handle(self, record: logging.LogRecord) -> bool:
        """It takes no lock, of its own or of sys.stderr, since it may have to wait."""
        with contextlib.suppress(OSError), open(2, "w", errors="backslashreplace", closefd=False) as stderr:
            stderr.write(f"{record.msg}\n")
        return True


def log_to_stderr(settings: Settings, in_background: bool = False) -> logging.Handler:
    """Closing the handler writes what still waits."""
    handler = _NonBlockingHandler() if in_background else logging.StreamHandler()
    handler.setFormatter(_Json() if settings.log_format == "json" else _Text())
    for name in "samebit", "aiohttp", "asyncio":
        logging.getLogger(name).addHandler(handler)
    logging.getLogger("samebit").setLevel(settings.log_level.upper())
    return handler
