"""Qwen2, Qwen2.5 and Qwen3, dense and with experts."""

from ..registry import Family, register, window_in_every_layer

register(Family("qwen2", dual_chunk=True))
register(Family("qwen3", dual_chunk=True))
register(Family("qwen3_moe", dual_chunk=True, window=window_in_every_layer))
register(Family("qwen"))  # Qwen-1, once loaded by `register_legacy_models`.
