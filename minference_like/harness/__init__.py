"""InfiniteBench (Zhang et al., "Extending Long Context Evaluation Beyond 100K Tokens"): data, prompts, scores and runs."""
