"""InternLM-XComposer2.5: CLIP on tiles, before an InternLM2 decoder with Partial LoRA. Its own code is never run."""
