"""The log: lines on standard error, as text or as JSON."""

import contextlib
import datetime
import json
import logging
import queue
import threading

from samebit.config.settings import Settings

_MOST_WAITING = 10000  # lines
_CLOSING_SECONDS = 1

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


class _NonBlockingHandler(logging.Handler):
    """Writes from a thread, since a pipe that nobody reads would otherwise stop every request."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(_MOST_WAITING)
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._dropped:
            setattr(record, FIELDS, getattr(record, FIELDS, {}) | {"dropped_before": self._dropped})
        try:
            self._lines.put_nowait(self.format(record))
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put(None, timeout=_CLOSING_SECONDS)
            self._writer.join(_CLOSING_SECONDS)
        super().close()

    def _write(self) -> None:
        # Not through sys.stderr, whose lock it would hold while it waits.
        with (
            contextlib.suppress(OSError),
            open(2, "w", errors="backslashreplace", buffering=1, closefd=False) as stderr,
        ):
            while (line := self._lines.get()) is not None:
                stderr.write(f"{line}\n")


def log_to_stderr(settings: Settings, in_background: bool = False) -> logging.Handler:
    """Closing the handler writes what still waits."""
    handler = _NonBlockingHandler() if in_background else logging.StreamHandler()
    handler.setFormatter(_Json() if settings.log_format == "json" else _Text())
    for name in "samebit", "aiohttp", "asyncio":
        logging.getLogger(name).addHandler(handler)
    logging.getLogger("samebit").setLevel(settings.log_level.upper())
    return handler
