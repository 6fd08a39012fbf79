# Generated scenes under rendered weather, and a network trained from random weights. No downloads.
# A long tail, on which the class ranking matters: 88% of the pixels are background.
classes: [background, car, pole, person, traffic sign, bus, rider]
source: {scenes: 240, val: &val {scenes: 16, offset: 9000}}
# Night is last: without retention, adapting to it lowers the scores of the daylight targets.
targets:
  - {name: fog, weather: fog, scenes: 24, offset: 3000, val: *val}
  - {name: snow, weather: snow, scenes: 24, offset: 4000, val: *val}
  - {name: rain, weather: rain, scenes: 24, offset: 2000, val: *val}
  - {name: night, weather: night, scenes: 24, offset: 1000, val: *val}
model: tiny
method: {name: mic, teacher_decay: 0.95}
agent: heuscm
image_width: 160
crop: 80
source_steps: 600
source_batch_size: 4
source_optimizer: {learning_rate: 1.0e-2, decoder_factor: 1}
steps: 24
steps_per_decision: 2
batch_size: 2
optimizer: {learning_rate: 2.0e-3, decoder_factor: 1}
# No arm has logit offsets, so the two agents differ only in the class ranking.
sweep:
  retention: [none, squall]
  agent: [none, heuscm]
  seed: [0, 1, 2]
