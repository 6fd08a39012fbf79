# CamVid-4 with a DINOv2-S guide.
base: [camvid4, small-guided]
sweep:
  seed: [0, 1, 2]
