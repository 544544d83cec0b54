"""GLM-4 in its native format, and GLM-4-0414 and GLM-Z1 (`glm4`)."""

from ..registry import Family, no_window, register

register(Family("glm", window=no_window, mlp_copies=4))
register(Family("glm4", window=no_window, mlp_copies=4))
register(Family("chatglm", window=no_window, mlp_copies=4))  # Once loaded by `register_legacy_models`.
