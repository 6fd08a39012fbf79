# MIC on DAWN-3, without logit adjustment and with the best value for MIC.
base: dawn3
method: mic
retention: none
agent: none
sweep:
  method.logit_adjustment: [0, 0.75]
  seed: [0, 1, 2, 3, 4]
