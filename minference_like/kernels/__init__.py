"""Attention over tensors and block lists. Nothing here knows about patterns, caches or Transformers."""
