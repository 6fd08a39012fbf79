"""Generated street scenes and rendered weather."""
