"""SmolLM3, in which every fourth layer has no RoPE."""

from typing import Any, ClassVar

from samebit.config.config_json import BadConfig, Size
from samebit.config.rope_config import Rope
from samebit.models.family import Count
from samebit.models.transformer import Windowed


class SmolLm3(Windowed, kw_only=True):
    summed_up: ClassVar = Windowed.summed_up | {"no_rope_layers", "no_rope_layer_interval"}
    rope_defaults: ClassVar = {"rope_theta": 2e6}

    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    tie_word_embeddings: bool = True
    sliding_window: Count | None = None
    use_sliding_window: bool = False
    no_rope_layers: tuple[int, ...] = ()  # despite its name, 1 is for a layer that has RoPE
    no_rope_layer_interval: Size = 4

    def rotates(self, number: int) -> bool:
        return bool(self.no_rope_layers[number] if self.no_rope_layers else (number + 1) % self.no_rope_layer_interval)

    def slides(self, number: int) -> bool:
        return self.use_sliding_window and not self.rotates(number)

    def ropes(self) -> tuple[Rope | None, ...]:
        return tuple(self.rope if self.rotates(number) else None for number in range(self.num_hidden_layers))

    def check(self) -> None:
        if 0 < (listed := len(self.no_rope_layers)) < self.num_hidden_layers:
            raise BadConfig(f"has {listed} no_rope_layers, but num_hidden_layers is {self.num_hidden_layers}")
        super().check()

    def details(self) -> dict[str, Any]:
        return super().details() | {"rotating": [*map(bool, self.ropes())]}
