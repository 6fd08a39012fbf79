"""Loading of checkpoints that other programs wrote."""
