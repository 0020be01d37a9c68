"""Granite 3's mixtures of experts."""

from samebit.config.config_json import Size
from samebit.kernels.interface import Routing
from samebit.models.blocks import Mixture
from samebit.models.granite import Granite
from samebit.models.transformer import Place
from samebit.weights.spellings import Spellings

_RENAMED = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.input_linear\.weight$": ".experts.gate_up_proj",
    r"\.output_linear\.weight$": ".experts.down_proj",
    r"\.router(\.layer)?\.": ".gate.",
}


class GraniteMoe(Granite, kw_only=True):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def experts(self) -> tuple[int, int]:
        return self.num_local_experts, self.num_experts_per_tok

    def spellings(self) -> Spellings:
        return Spellings(_RENAMED, experts=self.num_local_experts)

    def feed_forward(self, at: Place) -> Mixture:
        return self.mixture(at, self.intermediate_size, Routing(self.num_experts_per_tok))
