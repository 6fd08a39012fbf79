"""HeuSCM: the ranking policy, its α-fair gradient, and the base class of learning agents."""
