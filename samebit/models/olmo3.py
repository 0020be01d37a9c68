"""Olmo 3: norms after each block and over all queries and all keys, and a window in three layers of four."""

from typing import ClassVar

from samebit.models.blocks import Around, Step
from samebit.models.family import Epsilon
from samebit.models.transformer import Place, Windowed


class Olmo3(Windowed, kw_only=True):
    # transformers 5 does not give a theta at the top to the sliding layers. Another must be in rope_parameters.
    supported: ClassVar = {**Windowed.supported, "rope_theta": (5e5,), "rope_local_base_freq": ()}
    rope_defaults: ClassVar = {"rope_theta": 5e5}
    window_theta: ClassVar = 5e5

    rms_norm_eps: Epsilon = 1e-5

    def slides(self, number: int) -> bool:
        return (number + 1) % 4 != 0

    def norms(self, at: Place) -> tuple[Around, Around]:
        return self.around(at, after="post_attention_layernorm"), self.around(at, after="post_feedforward_layernorm")

    def qkv(self, at: Place) -> Step:
        return at.make.normalised_qkv(self.qkv_parts(at), self.attention_bias, *self.qk_norm_names(at))
