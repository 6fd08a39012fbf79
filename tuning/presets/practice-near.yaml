# Practice runs on cached features of CamVid-4's source frames, under rendered weather. Some
# sequences are held out as targets. Requires `--set data_root=DIR`, the directory of CamVid.
base: practice
classes: camvid
seed: 202
model: {name: resnet18.a1_in1k, max_stride: 16}
cache_features: true
method: {name: mic, teacher_decay: 0.95}
image_width: 480
crop: 128
source_steps: 300
source_batch_size: 8
source_optimizer: {learning_rate: 3.0e-3, decoder_factor: 1}
batch_size: 4
optimizer: {learning_rate: 1.0e-3, decoder_factor: 1}
source:
  images: &images ${data_root}/train
  labels: &labels ${data_root}/trainannot
  include: ["0006R0_f0[0-2]*", "0016E5_0[0-2578]*"]
targets:
  - &first
    name: night
    weather: night
    images: *images
    include: ["0016E5_0[46]*"]
    every: 2
    val: {images: *images, labels: *labels, include: ["0016E5_0[46]*"], offset: 1, every: 2}
  - {<<: *first, name: fog, weather: fog}
  - {<<: *first, name: rain, weather: rain}
  - {<<: *first, name: clear, weather: null}
sweep:
  method.name: [mic, dacs, squall]
  stages: [[night], [rain], [fog], [clear]]
