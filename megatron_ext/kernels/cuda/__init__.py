"""Triton kernels, flash attention and cuBLAS, for CUDA ranks."""
