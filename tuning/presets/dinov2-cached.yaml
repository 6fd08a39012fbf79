# A head on the cached tokens of a frozen DINOv2-S. Add `classes`, `source` and `targets`.
model: {name: dinov2, size: small}
cache_features: true
method:
  name: squall
  rounds: 1
  teacher_decay: 0.95
  rare_class_temperature: 0.3
  # After a class-balanced source stage, logit offsets lower the mIoU.
  logit_adjustment: 0
image_width: 560
crop: 112
balanced_source: true
source_steps: 600
source_batch_size: 16
source_optimizer: {learning_rate: 3.0e-3, decoder_factor: 1, weight_decay: 0.3}
steps: 80
batch_size: 8
optimizer: {learning_rate: 4.0e-4, decoder_factor: 1, weight_decay: 0.3}
