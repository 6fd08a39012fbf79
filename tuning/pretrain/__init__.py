"""Pre-training an agent's policy by reinforcement learning on many short runs."""
