"""Comparison of an adapted model with its unadapted model, with or without target labels."""
