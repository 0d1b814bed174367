"""The fused head and the kernels under it."""
