# The components of `retention: paper`, as in Yang et al., Tables 3 and 4.
base: camvid4
method: mic
# As in the paper. With frozen BatchNorm statistics, forgetting is negligible.
batch_norm: batch
agent: none
sweep:
  seed: [0, 1, 2]
  retention:
    - none
    - {name: paper, model_weights: false, feature_weights: false, replay: false}
    - {name: paper, feature_weights: false, blending: false, replay: false}
    - {name: paper, blending: false, replay: false}
    - {name: paper, blending: false}
    - paper
