"""All that touches a Transformers model: inspecting and proving it, and the wrappers around its parts."""
