"""Build InternLM-XComposer2.5 from Transformers' Llama and CLIP, with modules named as in the model's files.

The result stands in for the model's published code in `verify` and in `convert`'s check.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import CLIPVisionModel, LlamaForCausalLM

from megatron_ext.data.tokenize.internlm import IMAGE_ID
from megatron_ext.hub.configs import Config


@dataclass
class _ImageTokens:
    mask: Tensor | None = None  # [B, S], during a forward pass with images


class _PartialLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, rank: int, images: _ImageTokens) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.Plora_A = nn.Linear(inputs, rank, bias=False)
        self.Plora_B = nn.Linear(rank, outputs, bias=False)
        self.images = images

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        mask = self.images.mask
        if mask is None:
            return y
        return y.index_put((mask,), self.Plora_B(self.Plora_A(x[mask])), accumulate=True)


def _stand_in(owner: nn.Module, name: str, function: Any) -> None:
    """Replace a module's child `name` with a function, which Llama's code then calls and no state dict lists."""
    del owner._modules[name]
    setattr(owner, name, function)


def _rename(owner: nn.Module, **names: str) -> None:
    for old, new in names.items():
        owner.add_module(new, getattr(owner, old))
        _stand_in(owner, old, partial(_call, owner, new))


def _call(owner: nn.Module, name: str, *arguments: Any, **keywords: Any) -> Any:
    """Call a module's child by name, looking it up each time because PEFT may replace it."""
    return getattr(owner, name)(*arguments, **keywords)


def _from_qkv(attention: Any, slots: slice, x: Tensor) -> Tensor:
    """Return Q, K or V from InternLM's fused projection, where each KV head has its queries, key and value."""
    groups = attention.wqkv(x).unflatten(-1, (attention.config.num_key_value_heads, -1, attention.head_dim))
    return groups[..., slots, :].flatten(-3)


def _as_internlm(layer: Any, rank: int, images: _ImageTokens) -> None:
    attention = layer.self_attn
    slots = {"q_proj": slice(None, -2), "k_proj": slice(-2, -1), "v_proj": slice(-1, None)}
    width = sum(getattr(attention, name).out_features for name in slots)
    attention.wqkv = _PartialLinear(layer.hidden_size, width, rank, images)
    for name, slot in slots.items():
        _stand_in(attention, name, partial(_from_qkv, attention, slot))
    renamed = (
        (attention, {"o_proj": "wo"}),
        (layer.mlp, {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}),
    )
    for owner, names in renamed:
        for name in names:
            old = getattr(owner, name)
            setattr(owner, name, _PartialLinear(old.in_features, old.out_features, rank, images))
        _rename(owner, **names)
    _rename(layer, self_attn="attention", mlp="feed_forward")
    _rename(layer, input_layernorm="attention_norm", post_attention_layernorm="ffn_norm")


class XComposer(LlamaForCausalLM):
    """A Llama with CLIP stands in for InternLM-XComposer2.5. Its config comes from `as_transformers_config`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.text_config)
        self.images = _ImageTokens()
        for layer in self.model.layers:
            _as_internlm(layer, config.plora_rank, self.images)
        _rename(self.model, embed_tokens="tok_embeddings")
        _rename(self, lm_head="output")
        self.tile = config.vision_config.image_size
        clip = nn.ModuleDict({"vision_model": CLIPVisionModel(config.vision_config)})
        self.vit = nn.ModuleDict({"vision_tower": clip})
        joined = 4 * config.vision_config.hidden_size
        hidden = config.text_config.hidden_size
        self.vision_proj = nn.Sequential(nn.Linear(joined, hidden), nn.GELU(), nn.Linear(hidden, hidden))
        self.plora_glb_GN = nn.Parameter(torch.zeros(1, 1, joined))
        self.plora_sub_GN = nn.Parameter(torch.zeros(1, 1, 1, joined))

    def _patch_grid(self, view: Tensor) -> Tensor:
        """Encode one tile's pixels as [patches down, patches across, width]."""
        clip = self.vit.get_submodule("vision_tower.vision_model")
        rows = clip(view.to(self.plora_glb_GN.dtype), output_hidden_states=True).hidden_states[-1][0, 1:]
        return rows.unflatten(0, (round(len(rows) ** 0.5), -1))

    def _lines(self, grid: Tensor) -> Tensor:
        joined = torch.cat([grid[down::2, across::2] for down in (0, 1) for across in (0, 1)], 2)
        return torch.cat([piece for line in joined for piece in (line, self.plora_sub_GN[0, 0])])

    def _features(self, image: Tensor) -> Tensor:
        """Return the decoder's inputs for an image [1, 3, height, width] of whole tiles."""
        whole = self._patch_grid(F.interpolate(image, (self.tile, self.tile), mode="bicubic"))
        strips = (strip.split(self.tile, 3) for strip in image.split(self.tile, 2))
        stitched = torch.cat([torch.cat([self._patch_grid(tile) for tile in tiles], 1) for tiles in strips])
        return self.vision_proj(torch.cat([self._lines(whole), self.plora_glb_GN[0], self._lines(stitched)]))

    def with_images(self, input_ids: Tensor, images: list[Any], **keywords: Any) -> Any:
        features = torch.cat([self._features(torch.as_tensor(image)) for image in images])
        mask = input_ids == IMAGE_ID
        embedded = self.model.embed_tokens(input_ids).index_put((mask,), features)
        self.images.mask = mask
        try:
            return self(inputs_embeds=embedded, **keywords)
        finally:
            self.images.mask = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Intercept calls with `images`, so that `forward` keeps Llama's signature, which `generate` inspects."""
        if "images" in keywords:
            return self.with_images(*arguments, **keywords)
        return super().__call__(*arguments, **keywords)
