"""Phi-3 and Phi-4."""

from ..registry import Family, register, window_in_every_layer

register(Family("phi3", window=window_in_every_layer, mlp_copies=4))
