"""The `squall` retention: one low-rank expert for each target domain."""
