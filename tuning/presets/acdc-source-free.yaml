# Yang et al., Table 2: a model trained on Cityscapes adapts without source images.
# With `--set start=MODEL`, MODEL replaces source training.
base: acdc-continual
source_free: true
source_steps: 40000
source_batch_size: 2
retention: {name: paper, feature_weights: false}
