"""The base layer: errors, files, settings, registries, seeds and hardware."""
