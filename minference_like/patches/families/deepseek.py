"""GLM-4.7-Flash and DeepSeek-V3, which cache a latent in place of keys and values."""

from ..registry import Family, no_window, register

register(Family("glm4_moe_lite", window=no_window, latent=True))
register(Family("deepseek_v3", window=no_window, latent=True))
