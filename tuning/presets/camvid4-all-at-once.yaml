# A reference: all four targets in one stage, with the total steps of four stages.
base: camvid4
method: mic
retention: none
stages: [[night, rain, fog, snow]]
steps: 480
agent: none
sweep:
  seed: [0, 1, 2]
