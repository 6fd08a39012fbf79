# ImageNet ResNet-18 on small images: minutes on a CPU. Add `classes`, `source` and `targets`.
model: {name: resnet18.a1_in1k, max_stride: 16}
method: {name: squall, teacher_decay: 0.98}
image_width: 240
crop: 128
source_steps: 800
source_batch_size: 4
source_optimizer: {learning_rate: 5.0e-4, decoder_factor: 4}
steps: 120
batch_size: 2
optimizer: {learning_rate: 2.0e-4, decoder_factor: 4}
