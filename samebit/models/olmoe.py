"""OLMoE, a mixture of experts that normalises all of a token's queries as one, and all of its keys."""

from typing import ClassVar

from samebit.config.config_json import Positive, Size
from samebit.kernels.interface import Routing
from samebit.models.blocks import Mixture, Step
from samebit.models.family import Epsilon
from samebit.models.transformer import Place, Transformer


class Olmoe(Transformer, kw_only=True):
    aliases: ClassVar = {"num_local_experts": "num_experts"}

    max_position_embeddings: Size = 4096
    rms_norm_eps: Epsilon = 1e-5
    clip_qkv: Positive | None = None
    num_experts: Size = 64
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False

    def experts(self) -> tuple[int, int]:
        return self.num_experts, self.num_experts_per_tok

    def qkv(self, at: Place) -> Step:
        qkv = at.make.normalised_qkv(self.qkv_parts(at), self.attention_bias, *self.qk_norm_names(at))
        limit = self.clip_qkv
        return qkv if limit is None else lambda x: at.make.kernels.clip(qkv(x), limit)

    def feed_forward(self, at: Place) -> Mixture:
        routing = Routing(self.num_experts_per_tok, normalised=self.norm_topk_prob)
        return self.mixture(at, self.intermediate_size, routing)
