"""The C++ kernels, for CPU ranks."""
