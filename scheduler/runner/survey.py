"""A model's fingerprint without serving it. The tensors are read and hashed, and none is kept."""

from collections.abc import Callable
from typing import Any, cast

from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.kernels.interface import Kernels
from samebit.parallel.ranks import Ranks
from samebit.protocol.fingerprint import Fingerprint
from samebit.scheduler.devices import open_device
from samebit.scheduler.runner.fingerprint import Fingerprinter, device_kind
from samebit.scheduler.runner.shard import load_model


class _NoKernels:
    """Makes nothing of the layers that a model asks for."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        def nothing(*arguments: Any, **options: Any) -> None:
            pass

        return nothing


def fingerprint_of(config: ModelConfig, settings: Settings) -> Fingerprint:
    device = open_device(settings, config)
    _, parameters = load_model(config, settings, device.dtype, cast(Kernels, _NoKernels()), Ranks())
    kind = device_kind(device.kernels, device.card)
    return Fingerprinter(parameters.layout, kind, parameters.hasher.hashes()).fingerprint()
