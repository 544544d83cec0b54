"""Attention over block lists."""
