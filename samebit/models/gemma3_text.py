"""Gemma 3's language model. It normalises each head in place of the soft cap, and five layers in six slide."""

from typing import ClassVar

from samebit.config.config_json import Positive, Size
from samebit.models.blocks import Step, chain
from samebit.models.gemma2 import Gemma2, plus_one
from samebit.models.transformer import Place


class Gemma3Text(Gemma2, kw_only=True):
    # transformers reads a cap on attention's scores, and does not apply it.
    supported: ClassVar = {**Gemma2.supported, "attn_logit_softcapping": ()}
    other_names: ClassVar = ("gemma3",)
    wrappers: ClassVar = ("gemma3",)
    wrapped_defaults: ClassVar = {
        "vocab_size": 262208,
        "num_hidden_layers": 26,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
    }
    rope_defaults: ClassVar = {"rope_theta": 1e6}
    window_theta: ClassVar = 1e4

    max_position_embeddings: Size = 131072
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Size = 6

    def slides(self, number: int) -> bool:
        return (number + 1) % self.sliding_window_pattern != 0

    def qkv(self, at: Place) -> Step:
        return chain(super().qkv(at), at.make.head_norm(*self.qk_norm_names(at), plus_one))
