"""Qwen3-VL, multimodal Qwen3.5 and the Qwen3-Omni thinker: one vision tower, and M-RoPE whose axes take turns."""
