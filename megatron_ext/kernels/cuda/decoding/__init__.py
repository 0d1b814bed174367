"""Run a step of generation on a GPU: attention over pages, one token of Gated DeltaNet, and CUDA graphs."""
