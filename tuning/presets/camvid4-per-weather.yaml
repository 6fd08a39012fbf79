# A reference: one model per target, which requires the target's name at inference.
base: camvid4
method: mic
retention: none
agent: none
sweep:
  stages: [[night], [rain], [fog], [snow]]
  seed: [0, 1, 2]
