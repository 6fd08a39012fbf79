"""The built-in networks, and the adapters for the networks of other libraries."""
