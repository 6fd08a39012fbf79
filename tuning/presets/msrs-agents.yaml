# The agents under plain MIC, on real night with long-tailed classes. No arm has logit offsets.
base: msrs-mic
sweep:
  agent: [none, random, blda, heuscm, rllib-fair]
  seed: [0, 1, 2, 3, 4]
