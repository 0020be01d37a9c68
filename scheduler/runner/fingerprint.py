"""Works out a model's fingerprint on its device, and keeps it up as the weights change."""

import importlib.resources
import json
import re
from collections.abc import Mapping

from blake3 import blake3

from samebit.base.errors import FatalError
from samebit.config.logit_config import logit_config
from samebit.config.model_config import ModelConfig
from samebit.kernels.interface import ARITHMETIC, Kernels
from samebit.parallel.ranks import Ranks
from samebit.protocol.fingerprint import CONFIG_DIGITS, Fingerprint
from samebit.weights.digest import weights_digest
from samebit.weights.parameters import Layout


class Fingerprinter:
    """The hash of each tensor that is served, and the other parts of the fingerprint."""

    def __init__(self, layout: Layout, device: str, hashes: Mapping[str, str]) -> None:
        self._layout = layout
        self._unchanging = ARITHMETIC, device, layout.dtype, config_digest(layout.config)
        self.hashes = dict(hashes)

    def update(self, hashes: Mapping[str, str]) -> None:
        """With those of the tensors that have been replaced."""
        self.hashes.update(hashes)

    def fingerprint(self, replaced: Mapping[str, str] | None = None) -> Fingerprint:
        """As it is, or as it would be if the tensors with these hashes were swapped in."""
        hashes = {**self.hashes, **(replaced or {})}
        return Fingerprint(*self._unchanging, weights_digest(hashes, self._layout.shapes, self._layout.aliases))


def check_ranks_agree(own: Fingerprint, ranks: Ranks) -> None:
    """Each rank reads the checkpoint by itself, and rank 0 answers for all."""
    sample = int(own.weights_digest[:15], 16)  # as much as a collective's integer holds
    if ranks.least(sample) != -ranks.least(-sample):
        raise FatalError("the ranks have read different weights, so the checkpoint changed while they started")


def config_digest(config: ModelConfig) -> str:
    written = json.dumps(logit_config(config), sort_keys=True)
    return blake3(written.encode()).hexdigest()[:CONFIG_DIGITS]


def device_kind(kernels: Kernels, card: str) -> str:
    """No specification fixes the bits of the Triton kernels, so their source stands in for one."""
    if kernels.name != "triton":
        return "cpu"
    import torch  # here, since a CPU has no need of either
    import triton

    software = f"triton{triton.__version__}", f"torch{torch.__version__}", f"kernels{_gpu_source_digest()}"
    return "+".join(re.sub(r"[^A-Za-z0-9.]+", "_", part) for part in (card or "interpreter", *software))


def _gpu_source_digest() -> str:
    hashed, folders = blake3(), [importlib.resources.files("samebit.kernels.gpu")]
    for folder in folders:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if entry.is_dir():
                folders.append(entry)
            elif entry.name.endswith(".py"):
                hashed.update(entry.read_bytes())
    return hashed.hexdigest()[:8]
