"""Serving a model: an OpenAI-compatible server, and an attention back end for vLLM."""
