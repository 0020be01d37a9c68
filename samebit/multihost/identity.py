"""What the roles of one ring must agree on."""

import importlib.metadata
import inspect
import zlib

import msgspec

from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.protocol import commands, messages, weight_versions

Identity = dict[str, str]

# Each of these is read by one role alone.
_MAY_DIFFER = {"folder", "dtype", "sampling_defaults", "chat_template"}


def identity_of(settings: Settings, config: ModelConfig) -> Identity:
    # Two checkouts may have one version number and other messages.
    wire = zlib.crc32("".join(map(inspect.getsource, [messages, commands, weight_versions])).encode())
    model = {
        f"model's {name}": msgspec.json.encode(value).decode()
        for name, value in msgspec.structs.asdict(config).items()
        if name not in _MAY_DIFFER
    }
    return {"version": f"{importlib.metadata.version('samebit')}+{wire:08x}", "model": settings.model_name} | model


def difference(own: Identity, theirs: Identity) -> str:
    """The first, in words; empty if there is none."""
    differing = (name for name in own | theirs if own.get(name) != theirs.get(name))
    return next((f"whose {name} is {theirs.get(name)} and not {own.get(name)}" for name in differing), "")
