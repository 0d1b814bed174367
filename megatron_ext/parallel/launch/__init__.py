"""Starts ranks, or joins those that torchrun started."""
