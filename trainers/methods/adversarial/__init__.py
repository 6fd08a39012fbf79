"""Adversarial domain adaptation: AdvEnt, and the methods that build on it."""
