"""Agents that train the ranking policy with RLlib. Only `learner` imports Ray."""
