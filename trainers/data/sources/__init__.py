"""Readers of images, videos, labels and public data sets."""
