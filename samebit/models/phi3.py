"""Phi-3, Phi-3.5-mini and Phi-4: fused projections, and LongRoPE.

LongRoPE changes to other frequencies, at every position, once a sequence outgrows the original length. No cache could
give the same bits across that point, so such a model is served up to it.
"""

from typing import Any, ClassVar

from samebit.config.config_json import BadConfig, Size
from samebit.config.rope_config import ORIGINAL_LENGTH, read_rope, with_rope_overrides
from samebit.models.blocks import Mlp
from samebit.models.family import Count, Epsilon, Sizes
from samebit.models.transformer import Place, Windowed


class Phi3(Windowed, kw_only=True):
    reads_layer_types: ClassVar = False
    rope_defaults: ClassVar = {"partial_rotary_factor": 1.0}

    max_position_embeddings: Size = 4096
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Count | None = None

    def read_rope(self, written: dict[str, Any], overrides: dict[str, Any]) -> None:
        block = with_rope_overrides({ORIGINAL_LENGTH: 4096} | written, overrides)
        if block.get("rope_type") in ("su", "yarn"):  # its older names
            block["rope_type"] = "longrope"
        self.rope = read_rope(block, self.max_position_embeddings, self.rope_defaults, ("default", "longrope"))

    def check(self) -> None:
        super().check()
        pairs = self.rope.dimensions(self.head_size) // 2
        if self.rope.rope_type == "longrope" and len(self.rope.short_factor) != pairs:
            raise BadConfig(f"has {len(self.rope.short_factor)} numbers in short_factor, but RoPE turns {pairs} pairs")

    def sizes(self) -> Sizes:
        sizes = super().sizes()
        if self.rope.rope_type == "longrope":
            length = min(self.max_position_embeddings, self.rope.original_max_position_embeddings)
            sizes["context_length"] = sizes["max_positions"] = length
        return sizes

    def advice_on_length(self) -> str:
        return f"past {ORIGINAL_LENGTH}, longrope's angles depend on the sequence's length, which is not supported"

    def qkv_parts(self, at: Place) -> dict[str, int]:
        return {at.name("self_attn.qkv_proj"): sum(super().qkv_parts(at).values())}

    def feed_forward(self, at: Place) -> Mlp:
        return self.mlp(at, "mlp", self.intermediate_size, fused=True)
