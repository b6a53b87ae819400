"""Tensors in, tensors out. Needs only torch, so it can be tested and timed on its own."""
