"""The contact sheet and the cost estimate of `squall check`."""
