"""Failures that are reported as a message and not as a traceback."""


class FatalError(RuntimeError):
    """A reason why the server cannot start or go on. The message is one line for the operator."""


class RingBroken(Exception):
    """A break between roles on separate hosts, in which messages may have been lost. It says where, and why."""


class RequestError(RuntimeError):
    """An error that ends one request, with its HTTP status. `param` names the field at fault, if there is one."""

    status = 500

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidRequest(RequestError, ValueError):
    """A request that is wrong in itself."""

    status = 400


class UnknownModel(RequestError):
    """A request for a model that is not served here."""

    status = 404


class Unauthorized(RequestError):
    """A request without the key that its route needs."""

    status = 401


class Forbidden(RequestError):
    """A request for a route that this caller may not use."""

    status = 403


class SlowClient(RequestError):
    """A body that stopped arriving."""

    status = 408


class BodyTooLarge(RequestError):
    """A body above --max-body-bytes."""

    status = 413


class Overloaded(RequestError):
    """A request that found the queue full."""

    status = 429


class Unavailable(RequestError):
    """A request that the server cannot serve just now."""

    status = 503
