"""What a route has to work with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from samebit._errors import UnknownModel
from samebit._settings import Settings
from samebit.frontend._fields import parse_fields
from samebit.frontend._wire import read_json
from samebit.tokenizer_manager._manager import TokenizerManager

_Body = TypeVar("_Body", bound=msgspec.Struct)


@dataclass(frozen=True, slots=True)
class Service:
    manager: TokenizerManager
    settings: Settings
    started: int  # seconds since the epoch

    async def read(self, http: web.Request, into: type[_Body]) -> _Body:
        return self.parse(await read_json(http), into)

    def parse(self, fields: dict[str, Any], into: type[_Body]) -> _Body:
        body = parse_fields(fields, into, self.manager.config.sampling_defaults)
        model, served = getattr(body, "model", None), self.settings.model_name
        if model and model != served:
            raise UnknownModel(f"the model {model[:200]!r} does not exist; this server has {served!r}", "model")
        return body


Route = Callable[[web.Request, Service], Awaitable[web.StreamResponse]]
