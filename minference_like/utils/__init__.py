"""Small helpers that know nothing of attention."""
