"""Clustering of unlabelled images and videos into domains, by appearance."""
