# A low-cost baseline: the unadapted network with per-target BatchNorm statistics.
base: camvid4
method: source-only
retention: {name: squall, budget: 0, restyled_share: 0, own_statistics: 0.75}
steps: 1
sweep:
  seed: [0, 1, 2, 3, 4]
