"""The architectures that come registered. Each states only what sets it apart."""

from . import glm, llama, mistral, phi3, qwen

__all__ = ["glm", "llama", "mistral", "phi3", "qwen"]
