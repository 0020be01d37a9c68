"""The adapters in host memory, by name, and the commands that load and unload them."""

import functools
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from samebit.adapters.reading import adapter_from_tensors, read_adapter
from samebit.adapters.rules import AdapterRules
from samebit.base.errors import FatalError, InvalidRequest
from samebit.config.settings import Settings
from samebit.protocol.commands import LoadAdapter
from samebit.protocol.fingerprint import with_adapter
from samebit.protocol.messages import AdapterInfo, Generate, State
from samebit.scheduler.runner.interface import Runner
from samebit.scheduler.updates.job import Reader
from samebit.scheduler.updates.shared import shared_tensors
from samebit.weights.adapter import Adapter

_LONGEST_NAME = 256


@dataclass(frozen=True)
class Loaded:
    """An adapter as it was loaded. A request keeps this, whatever becomes of the name."""

    adapter: Adapter
    path: str
    version: str | None


Names = Mapping[str, Loaded]


class Adapters:
    """The names in use. An adapter is read and checked beside the steps, and nothing changes until `serve`."""

    def __init__(self, runner: Runner, settings: Settings, offer: Callable[[Adapter], None]) -> None:
        self.loaded: Names = {}
        self.by_digest: dict[str, Adapter] = {}  # those, and the ones that a fleet's open requests began with
        self._runner, self._settings, self._offer = runner, settings, offer
        self._reader = Reader()
        for name, path in settings.lora_paths.items():
            try:
                self._check(action := LoadAdapter(name, path))
                self.serve(self._with(action, _read(action, self.rules())))
            except InvalidRequest as error:
                raise FatalError(f"cannot load the adapter {name!r}: {error}") from None

    def load(self, action: LoadAdapter) -> Generator[None, None, Names]:
        """The names as they would be afterwards, like the next."""
        if not self._settings.enable_lora:
            raise InvalidRequest("adapters need a server that was started with --enable-lora")
        adapter = yield from self._reader.run(functools.partial(_read, action, self.rules()))
        self._check(action)  # only now, since earlier commands may have changed the names
        return self._with(action, adapter)

    def unload(self, name: str) -> Generator[None, None, Names]:
        yield from self._reader.run(lambda: None)  # after the loads that came before it
        if name == self._settings.default_adapter:
            raise InvalidRequest(f"the adapter {name!r} is the served model; it can be replaced, but not unloaded")
        self.named(name)
        return {other: loaded for other, loaded in self.loaded.items() if other != name}

    def serve(self, names: Names, unnamed: Iterable[Adapter] = ()) -> None:
        for name, loaded in names.items():
            if loaded is not self.loaded.get(name):
                self._offer(loaded.adapter)
        self.loaded = names
        self.by_digest = {one.digest: one for one in [*unnamed, *(loaded.adapter for loaded in names.values())]}

    def named(self, name: str) -> Loaded:
        if name not in self.loaded:
            raise InvalidRequest(f"no adapter is loaded as {name[:_LONGEST_NAME]!r}")
        return self.loaded[name]

    def of(self, request: Generate) -> Loaded | None:
        if (pinned := request.pinned_adapter) is None:
            return None if request.adapter is None else self.named(request.adapter)
        if pinned.digest not in self.by_digest:
            raise InvalidRequest(f"the adapter that was loaded as {pinned.name!r} is gone")
        return Loaded(self.by_digest[pinned.digest], pinned.path, pinned.own_version)

    def rules(self) -> AdapterRules:
        runner, modules = self._runner, self._settings.lora_target_modules
        return AdapterRules(runner.layout, runner.info.max_lora_rank, modules, dict(runner.fingerprinter.hashes))

    def _check(self, action: LoadAdapter) -> None:
        name, settings = action.name, self._settings
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise InvalidRequest(f"an adapter's name must be 1 to {_LONGEST_NAME} printable characters")
        if name == settings.model_name and name != settings.default_adapter:
            raise InvalidRequest(f"{name!r} is the base model's name; choose another for the adapter")
        if name in self.loaded and not action.replace:
            raise InvalidRequest(f"an adapter is loaded as {name!r} already; unload it, or set load_inplace")
        if name not in self.loaded and len(self.loaded) >= settings.max_cpu_loras:
            raise InvalidRequest(f"{len(self.loaded)} adapters are loaded, which is --max-cpu-loras; unload one")

    def _with(self, action: LoadAdapter, adapter: Adapter) -> Names:
        return {**self.loaded, action.name: Loaded(adapter, action.path, action.version)}


def with_adapters(state: State, names: Names) -> State:
    infos = (
        AdapterInfo(name, one.path, one.adapter.rank, one.adapter.digest, *origin(one, state), one.version)
        for name, one in names.items()
    )
    return replace(state, adapters=tuple(infos))


def origin(loaded: Loaded | None, state: State) -> tuple[str, str]:
    """The weight version and the fingerprint of what is computed now, with this adapter or with none."""
    if loaded is None:
        return state.weight_version, state.system_fingerprint
    return loaded.version or state.weight_version, with_adapter(state.system_fingerprint, loaded.adapter.digest)


def _read(action: LoadAdapter, rules: AdapterRules) -> Adapter:
    if action.path:
        return read_adapter(action.path, rules)
    return adapter_from_tensors(action.config, shared_tensors(action.address, action.tensors), rules)
