"""OLMo 2. Its norms come after each block, and it normalises all of a token's queries as one, and all of its keys."""

from samebit.models.blocks import Around, Step
from samebit.models.family import Epsilon
from samebit.models.transformer import Place, Transformer


class Olmo2(Transformer, kw_only=True):
    rms_norm_eps: Epsilon = 1e-5

    def norms(self, at: Place) -> tuple[Around, Around]:
        return self.around(at, after="post_attention_layernorm"), self.around(at, after="post_feedforward_layernorm")

    def qkv(self, at: Place) -> Step:
        return at.make.normalised_qkv(self.qkv_parts(at), self.attention_bias, *self.qk_norm_names(at))
