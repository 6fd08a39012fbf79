"""Prediction, evaluation and export of a trained network."""
