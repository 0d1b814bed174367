"""Launching ranks, process groups, and what adapts megatron-core to the machine."""
