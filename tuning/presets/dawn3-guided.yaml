# DAWN-3 with a DINOv2-S guide.
base: [dawn3, small-guided]
sweep:
  seed: [0, 1, 2]
