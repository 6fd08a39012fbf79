# The upper control: the same recipe with each target's `labels`. Use as `base: [CONFIG, control-all-labels]`.
control: all-labels
