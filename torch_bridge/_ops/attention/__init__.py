"""Attention within segments. `choice` lists the kernels, and each has a file of its own."""
