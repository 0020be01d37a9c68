"""What a server's forward pass does not have, and an attached policy therefore refuses."""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import nn

_NOISE = "attention_dropout", "hidden_dropout", "jitter_noise", "neftune_noise_alpha"  # kept outside an nn.Dropout
_HARMLESS = {"use_cache", "cache_position", "num_items_in_batch", "shift_labels", "ignore_index"}
_PACKING = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}  # position_ids says the same
_NO_CACHE = "; sample from the server, or pass use_cache=False"
_TRL = "; of TRL's trainers only GRPOTrainer takes an attached policy, by use_samebit"
_ADVICE = {"past_key_values": _NO_CACHE, "cache": _NO_CACHE, "fused_lm_head": _TRL}
_ADVICE |= dict.fromkeys(_PACKING, "; pack by position_ids")


def refuse_randomness(policy: nn.Module) -> None:
    for prefix, module in policy.named_modules():
        for name in ("p",) if isinstance(module, nn.Dropout) else _NOISE:
            if module.training and isinstance(rate := vars(module).get(name), int | float) and rate > 0:
                raise ValueError(
                    f"{prefix}.{name} is {rate}, but a server has no dropout or other noise; "
                    "set it to 0 in the config, or call policy.eval()"
                )


def refuse_arguments(options: Mapping[str, Any], has_positions: bool) -> None:
    for name in sorted(options.keys() - _HARMLESS - (_PACKING if has_positions else set())):
        if options[name] is not None and options[name] is not False:
            raise ValueError(f"an attached policy does not take {name}{_ADVICE.get(name, '')}")
    # transformers 5.0 passes no cache in `generate`, but counts on the model to have kept one.
    if (places := options.get("cache_position")) is not None and places[:1].any():
        raise ValueError(f"cache_position must begin at 0, since an attached policy keeps no cache{_NO_CACHE}")


def refuse_backbone(*_: object, **__: object) -> NoReturn:
    """The forward of `policy.model`. Fused heads call that, and would train on transformers' logprobs unawares."""
    raise ValueError(
        "an attached policy's backbone was called by itself, which would run transformers' forward pass. "
        f"Call the whole policy, or detach it{_TRL}"
    )
