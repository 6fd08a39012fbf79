"""Data loading: frames from files or generated scenes, rendered weather, and training batches."""
