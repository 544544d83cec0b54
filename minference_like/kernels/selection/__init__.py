"""Choosing the key blocks that a sparse prefill reads."""
