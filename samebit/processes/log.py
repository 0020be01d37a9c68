"""The log: lines on standard error, as text or as JSON."""

import datetime
import json
import logging
import queue
from logging.handlers import QueueHandler, QueueListener

from samebit.config.settings import Settings
from samebit.processes.standard_streams import LineWriter

_MOST_WAITING = 10000  # lines
_FLUSH_SECONDS = 2
_LINE_SECONDS = 0.25  # well below the shortest --watchdog-timeout
_LAST_MESSAGE = "the log ends"  # written only to say that lines before it are missing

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

    def __init__(self, formatter: logging.Formatter, patience: float) -> None:
        """A caller waits so many seconds for its line to be written, unless an earlier line is stuck."""
        self._lines: queue.Queue[logging.LogRecord] = queue.Queue()
        super().__init__(self._lines)
        self._patience = patience
        self._dropped = 0
        QueueListener(self._lines, _StandardError(formatter)).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _MOST_WAITING:
            self._dropped += 1
            return
        waits = self._patience and not self._lines.unfinished_tasks
        super().emit(record)
        if waits:
            self._wait(self._patience)

    def enqueue(self, record: logging.LogRecord) -> None:
        _add_dropped(record, self._dropped)
        self._dropped = 0
        super().enqueue(record)

    def flush(self) -> None:
        self._wait(_FLUSH_SECONDS)

    def close(self) -> None:
        self.enqueue(logging.LogRecord("samebit", logging.WARNING, "", 0, _LAST_MESSAGE, None, None))
        self.flush()
        super().close()

    def _wait(self, seconds: float) -> None:
        """The queue's own `join` would wait for ever for such a pipe."""
        with self._lines.all_tasks_done:
            self._lines.all_tasks_done.wait_for(lambda: not self._lines.unfinished_tasks, seconds)


class _StandardError(logging.Handler):
    """Drops a line that cannot be written, as on a full disk, and counts it in the next."""

    def __init__(self, formatter: logging.Formatter) -> None:
        super().__init__()
        self.setFormatter(formatter)
        self._writer = LineWriter(2)
        self._dropped = 0

    def handle(self, record: logging.LogRecord) -> bool:
        """It takes no lock, since it may have to wait."""
        self._dropped = _add_dropped(record, self._dropped)
        if self._dropped or record.msg is not _LAST_MESSAGE:
            try:
                self._writer.write(self.format(record))
                self._dropped = 0
            except (OSError, TypeError, ValueError):  # or a field is no JSON, which must not end the thread either
                self._dropped += 1
        return True


def _add_dropped(record: logging.LogRecord, count: int) -> int:
    """Adds to the number of lines that the record says are missing before it, and returns the sum."""
    fields = getattr(record, FIELDS, {})
    if count := count + fields.get("dropped_before", 0):
        setattr(record, FIELDS, fields | {"dropped_before": count})
    return count


def log_to_stderr(settings: Settings, in_background: bool = False) -> logging.Handler:
    """Closing the handler writes what still waits. A child is killed instead, so it waits a moment for each line."""
    formatter = _Json() if settings.log_format == "json" else _Text()
    handler = _NonBlockingHandler(formatter, patience=0 if in_background else _LINE_SECONDS)
    for name in "samebit", "aiohttp", "asyncio":
        logging.getLogger(name).addHandler(handler)
    logging.getLogger("samebit").setLevel(settings.log_level.upper())
    return handler
