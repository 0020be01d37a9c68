"""The one call that brings a policy's servers up to date."""

import contextlib
import os
from pathlib import Path

from torch import nn

from samebit.protocol.weight_versions import checked_version
from samebit.training.attachment import layout_of
from samebit.training.sync.policy import served_tensors
from samebit.training.sync.ranks import TrainerRanks
from samebit.training.sync.servers import Destinations, Local, Server, servers_in
from samebit.training.sync.update import Served, Update

_Folder = str | os.PathLike[str] | None


def send_weights(
    policy: nn.Module,
    to: Destinations | None,
    weight_version: str | int | None = None,
    folder: _Folder = None,
    api_key: str | None = None,
) -> str:
    """Gives an LLM, a server's URL or a list of them the policy's weights. Returns the first one's weight version.

    Weights go to a URL over a torch.distributed group, or through `folder`, which the servers must see at the same
    path. Each server must then have the policy's weights digest, and for an attached policy its whole fingerprint.
    Otherwise a RuntimeError names it, and says which servers did change.

    Under DistributedDataParallel or FSDP2 every rank calls this, and all fail if one does. The first rank sends to the
    URLs. The others update only an LLM of their own, and may pass None.
    """
    ranks = TrainerRanks.of(policy)
    servers = ranks.together(lambda: servers_in(to or [], api_key))
    return send_from(ranks, policy, servers, weight_version, folder).version


def send_from(
    ranks: TrainerRanks, policy: nn.Module, servers: list[Server], version: str | int | None, folder: _Folder
) -> Served:
    """For a caller that knows the ranks, although the policy's wrappers may not show them."""
    layout = layout_of(policy, "float32")  # its tensors are the same in any dtype

    def begin() -> None:
        own = [one for one in servers if ranks.rank == 0 or isinstance(one, Local)]
        if ranks.rank == 0 and not own:
            raise ValueError("`to` names no server")
        update.open(
            own, None if version is None else checked_version(version), None if folder is None else Path(folder)
        )

    with contextlib.closing(Update(policy, layout)) as update:
        ranks.together(begin)
        for name, tensor in served_tensors(policy, layout):
            update.add(name, tensor)
        ranks.together(update.flush)
        return Served(*ranks.first(ranks.together(update.commit)))
