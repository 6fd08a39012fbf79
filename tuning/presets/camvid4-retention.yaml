base: camvid4
method: mic
agent: none
sweep:
  retention: [none, paper, squall]
  seed: [0, 1, 2, 3, 4]
