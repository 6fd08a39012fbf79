# DAWN-3 with the network and the learning rates of `small-dinov2`.
base: [dawn3, small-dinov2]
sweep:
  seed: [0, 1, 2]
