"""What the roles of one ring must agree on."""

import importlib.metadata
import types
import typing
import zlib

import msgspec

from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.kernels.interface import ARITHMETIC
from samebit.processes.ipc import INCOMING

Identity = dict[str, str]

# Each of these is read by one role alone.
_MAY_DIFFER = {"folder", "dtype", "sampling_defaults", "chat_template", "tokenizer_folder"}
# These are compared by what they come to, however they are spelled.
_MAY_DIFFER |= {"overrides", "revisions", "class_name", "family_keys", "details"}


def identity_of(settings: Settings, config: ModelConfig) -> Identity:
    # Two checkouts may have one version number and other messages.
    wire = zlib.crc32(msgspec.json.encode([*map(schema_of, INCOMING.values())]))
    model = {
        f"model's {name}": msgspec.json.encode(value).decode()
        for name, value in (msgspec.structs.asdict(config) | config.details).items()
        if name not in _MAY_DIFFER
    }
    version = f"{importlib.metadata.version('samebit')}+{wire:08x}"
    program = {"arithmetic": str(ARITHMETIC), "version": version}
    return program | {"model": settings.model_name, "revision": settings.revision or "main"} | model


def schema_of(kind: typing.Any) -> object:
    """All that decides how a message is read. msgspec's JSON schema has docstrings, and lacks an array's names."""
    if hasattr(kind, "__struct_fields__"):
        fields = [(one.encode_name, schema_of(one.type), repr(one.default)) for one in msgspec.structs.fields(kind)]
        return kind.__struct_config__.tag, kind.__struct_config__.array_like, fields
    origin = typing.get_origin(kind) or kind
    name = "Union" if origin is types.UnionType else getattr(origin, "__name__", str(origin))  # alike in any Python
    return name, [*map(schema_of, typing.get_args(kind))]


def difference(own: Identity, theirs: Identity) -> str:
    """The first, in words; empty if there is none."""
    differing = (name for name in own | theirs if own.get(name) != theirs.get(name))
    return next((f"whose {name} is {theirs.get(name)} and not {own.get(name)}" for name in differing), "")
