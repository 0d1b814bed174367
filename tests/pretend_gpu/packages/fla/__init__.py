"""Stands in for flash-linear-attention. Put the folder above this one on the path."""
