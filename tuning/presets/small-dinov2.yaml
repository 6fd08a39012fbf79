# DINOv2-S with low-rank adapters, on the small images of `small`. Add your data.
base: small
# The patches are coarse for images this small, so prediction upscales the images.
model: {name: dinov2, size: small, adapter_rank: 8, prediction_scale: 1.5}
method:
  # The frozen backbone already prevents feature drift.
  feature_distance: 0
  # The initial pseudo-labels of full images are more accurate than an EMA teacher's on crops.
  rounds: 1
crop: 126
source_steps: 600
source_optimizer: {learning_rate: 1.0e-3, decoder_factor: 2}
optimizer: {learning_rate: 5.0e-4, decoder_factor: 2}
retention: squall
