"""Scores, TensorBoard logs, trajectories and progress output of a run."""
