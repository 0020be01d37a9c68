"""Failures that are reported as a message and not as a traceback."""


class FatalError(RuntimeError):
    """The server cannot start or go on. The message is one line that tells the operator why."""


class RingBroken(Exception):
    """Between roles on separate hosts, messages may have been lost. The message says where, and why."""


class RequestError(RuntimeError):
    """Ends one request. `param` names the field at fault, if there is one."""

    status = 500

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidRequest(RequestError, ValueError):
    status = 400


class UnknownModel(RequestError):
    status = 404


class Unauthorized(RequestError):
    status = 401


class Forbidden(RequestError):
    status = 403


class SlowClient(RequestError):
    status = 408


class BodyTooLarge(RequestError):
    status = 413


class Overloaded(RequestError):
    status = 429


class Unavailable(RequestError):
    status = 503
