"""The layout of the observation, and the per-class statistics that fill it."""
