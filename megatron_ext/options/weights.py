"""How the starting model's weights are held."""

from typing import Literal

from megatron_ext.options.base import Options


class WeightOptions(Options):
    """Quantized weights."""

    quantize: Literal["nf4", "int8"] | None = None
    """Hold the decoder's frozen linear layers in 4 or 8 bits, under LoRA."""
