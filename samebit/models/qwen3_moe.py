"""Qwen3's mixtures of experts. Each head's query and key are normalised, and some layers may be dense."""

from typing import ClassVar

from samebit.config.config_json import Size
from samebit.kernels.interface import Routing
from samebit.models.blocks import Mixture, Mlp
from samebit.models.transformer import Place, Windowed


class Qwen3Moe(Windowed, kw_only=True):
    tokenizer_class: ClassVar = "Qwen2Tokenizer"
    aliases: ClassVar = {"num_local_experts": "num_experts"}
    reads_layer_types: ClassVar = False

    num_key_value_heads: Size = 4
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    num_experts: Size = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def has_head_norm(self) -> bool:
        return True

    def experts(self) -> tuple[int, int]:
        return self.num_experts, self.num_experts_per_tok

    def feed_forward(self, at: Place) -> Mlp | Mixture:
        if at.number in self.mlp_only_layers or (at.number + 1) % self.decoder_sparse_step:
            return super().feed_forward(at)
        routing = Routing(self.num_experts_per_tok, normalised=self.norm_topk_prob)
        return self.mixture(at, self.moe_intermediate_size, routing)
