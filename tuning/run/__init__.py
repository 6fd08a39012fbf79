"""The training loop of one run, and the code that launches it."""
