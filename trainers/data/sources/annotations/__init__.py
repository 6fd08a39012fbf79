"""Readers of the boxes and polygons that annotation tools export."""
