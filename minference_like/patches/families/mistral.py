"""Mistral: one sliding window, or none, for all layers."""

from ..registry import Family, register, window_in_every_layer

register(Family("mistral", window=window_in_every_layer))
