"""The components of a self-training step."""
