"""Faster or leaner equivalents of PyTorch operations."""
