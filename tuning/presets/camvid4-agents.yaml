base: camvid4
method: mic
retention: paper
sweep:
  agent: [none, random, hardest, easiest, rare, heuscm, rllib-fair, rllib-ppo, oracle]
  seed: [0, 1, 2, 3, 4]
