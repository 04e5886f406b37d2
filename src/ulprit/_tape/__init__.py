"""A reference as a recorded program, and its replay in float64."""
