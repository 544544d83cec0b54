"""InfiniteBench (Zhang et al., "Extending Long Context Evaluation Beyond 100K Tokens"): data, scores and runs."""
