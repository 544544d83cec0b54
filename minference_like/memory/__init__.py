"""Planning memory and time, placing a call on devices, and asking devices how much they have."""
