"""Sweeps on Ray Tune: planning, resource allocation, trials and early stopping."""
