"""Llama 2 and 3, and the models that borrow their code, such as SmolLM2 and Yi."""

from ..registry import Family, no_window, register

register(Family("llama", window=no_window))
