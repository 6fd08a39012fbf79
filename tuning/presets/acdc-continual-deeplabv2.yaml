# Yang et al., Table 1, the continual DeepLabV2 rows: AdvEnt and MuHDi, with and without retention.
base: acdc-continual
model: {name: deeplabv2, auxiliary_weight: 0.1}
method: {name: advent, ignored_rows: [0, 0]}
image_width: 1024
# Two square crops contain as many pixels as the recipe's single full image.
steps: 60000
optimizer:
  {algorithm: sgd, learning_rate: 2.5e-4, weight_decay: 5.0e-4, warmup: 0, power: 0.9, horizon: 2}
sweep:
  method: [advent, muhdi]
  retention: [none, paper]
