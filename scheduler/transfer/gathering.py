"""How a replica gets the weights and the adapters of its fleet: from another replica, from a folder, or from both.

This runs on a thread, and changes nothing that is served. Whatever comes is checked against its digest.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping

from samebit.adapters.reading import read_adapter
from samebit.adapters.rules import AdapterRules
from samebit.base.errors import FatalError, InvalidRequest
from samebit.protocol.messages import Stage, State
from samebit.scheduler.runner.fingerprint import Fingerprinter
from samebit.scheduler.transfer.tensors import Source
from samebit.scheduler.updates.disk import read_checkpoint
from samebit.scheduler.updates.staging import Staging
from samebit.weights.adapter import Adapter
from samebit.weights.parameters import Layout

_log = logging.getLogger(__name__)


def gather_weights(order: Stage, source: Source | None, layout: Layout, own: Fingerprinter) -> Staging | None:
    """None if it has them already."""
    state = order.state
    if str(own.fingerprint()) == state.system_fingerprint:
        return None

    def checked(staging: Staging) -> Staging:
        if str(own.fingerprint(staging.hasher.hashes())) != state.system_fingerprint:
            raise InvalidRequest(f"neither another replica nor {state.model_path} has the weights")
        return staging

    if source is None:
        return checked(read_checkpoint(state.model_path, layout))
    if order.folder_first:
        with contextlib.suppress(InvalidRequest, FatalError):  # this host may not see the folder
            return checked(read_checkpoint(state.model_path, layout))
    return checked(_fetched(state, source, layout, own.hashes))


def _fetched(state: State, source: Source, layout: Layout, own: Mapping[str, str]) -> Staging:
    """Just the tensors that differ. Those that the source has never swapped in are as its checkpoint has them."""
    staging, listing = Staging(layout), source.listing(state.system_fingerprint)
    differing = [name for name in layout.shapes if listing.hashes.get(name) != own[name]]
    held = {name: listing.sizes[name] for name in differing if name in listing.sizes}
    for name, tensor in source.tensors(state.system_fingerprint, held):
        staging.put(name, name, tensor.reshape(layout.shapes[name]))
    if others := [name for name in differing if name not in held]:
        stored = read_checkpoint(state.model_path, layout).tensors
        for name in others:
            staging.put(name, name, stored[name])
    return staging


def gather_adapters(
    order: Stage, source: Source | None, own: Mapping[str, Adapter], rules: AdapterRules, staging: Staging | None
) -> dict[str, Adapter]:
    """By digest. With no replica left to ask, one that its folder does not have either is left out."""
    paths = dict.fromkeys(order.in_use, "") | {info.digest: info.path for info in order.state.adapters}
    rules = dataclasses.replace(rules, hashes={**rules.hashes, **(staging.hasher.hashes() if staging else {})})
    adapters = {}
    for digest, path in paths.items():
        try:
            adapters[digest] = own.get(digest) or _adapter(digest, path, source, rules)
        except InvalidRequest as error:
            if source:
                raise
            _log.warning("an adapter was lost with the last replica that had it: %s", error)
    return adapters


def _adapter(digest: str, path: str, source: Source | None, rules: AdapterRules) -> Adapter:
    if not (source or path):
        raise InvalidRequest("it came as tensors")
    adapter = Adapter.of(source.factors(digest), rules.layout.dtype) if source else read_adapter(path, rules)
    if adapter.digest != digest:
        raise InvalidRequest(f"{'the source' if source else path} has another adapter")
    return adapter
