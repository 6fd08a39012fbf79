# The source-free experiment of Yang et al. on BDD-3.
base: bdd3-mic
source_free: true
sweep:
  retention: [none, {name: paper, feature_weights: false}]
  seed: [0, 1, 2]
