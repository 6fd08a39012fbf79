# The lower control: the same recipe without any target image. Use as `base: [CONFIG, control-no-target]`.
control: no-target
