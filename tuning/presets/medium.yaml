# DINOv2-B with LoRA at half of Cityscapes' size, sized for about an hour on one GPU.
# Add `classes`, `source` and `targets`.
model: {name: dinov2, size: base, adapter_rank: 16, decoder_width: 256}
method: {name: squall, teacher_decay: 0.995, rounds: 1}
image_width: 1024
crop: 504
source_steps: 10000
source_batch_size: 8
source_optimizer: {learning_rate: 5.0e-4, decoder_factor: 2}
steps: 3000
batch_size: 4
optimizer: {learning_rate: 2.0e-4, decoder_factor: 2}
checkpoint_seconds: 300
retention: squall
