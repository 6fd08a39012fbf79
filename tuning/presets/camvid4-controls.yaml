# Controls for HeuSCM's gain. Requires `--set agent.rankings=DIR`, a finished `camvid4-agents` sweep.
base: camvid4
method: mic
retention: paper
agent: replay
sweep:
  agent: [replay, same-area]
  seed: [0, 1, 2, 3, 4]
