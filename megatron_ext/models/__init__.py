"""Model families, built from megatron-core's layers."""
