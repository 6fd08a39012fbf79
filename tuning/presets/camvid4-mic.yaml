# MIC on CamVid-4, without logit adjustment and with the best value for MIC.
base: camvid4
method: mic
retention: none
agent: none
sweep:
  method.logit_adjustment: [0, 0.75]
  seed: [0, 1, 2, 3, 4]
