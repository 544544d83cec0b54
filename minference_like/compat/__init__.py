"""What existing programs and checkpoints need: the MInference drop-in, and the ChatGLM and Qwen-1 formats."""
