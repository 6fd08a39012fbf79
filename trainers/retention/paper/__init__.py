"""Domain knowledge retention, as published by Yang et al. (AAAI 2024)."""
