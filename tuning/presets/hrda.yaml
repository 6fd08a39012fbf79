# HRDA on MiT-B5 at full resolution. Add `targets`, or list this base after a preset with targets.
base: daformer
method: {ignored_rows: [0, 0]}
model: {name: hrda, network: {name: daformer, size: b5}, detail: 512}
source: {dataset: cityscapes, image_width: 2048}
image_width: 1920
crop: 1024
recompute_activations: true
