"""Comparing runs in the terminal, in CSV and LaTeX tables, and on an HTML page."""
