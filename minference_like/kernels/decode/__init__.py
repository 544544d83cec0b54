"""What only a decoding step runs."""
