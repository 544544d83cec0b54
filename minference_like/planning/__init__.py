"""Memory arithmetic from a config alone. `plan` prints it, and `patch` places a prompt by it."""
