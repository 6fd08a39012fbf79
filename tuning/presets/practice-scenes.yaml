# Practice runs on generated scenes, with balanced and with long-tailed classes. No downloads.
base: [demo, practice]
seed: 200
source: {scenes: 240, offset: 20000}
targets:
  - {name: night, weather: night, scenes: 48, offset: 21000, val: &val {scenes: 12, offset: 29000}}
  - {name: rain, weather: rain, scenes: 48, offset: 22000, val: *val}
  - {name: fog, weather: fog, scenes: 48, offset: 23000, val: *val}
  - {name: snow, weather: snow, scenes: 48, offset: 24000, val: *val}
source_steps: 400
sweep:
  classes: [scenes, [background, car, pole, person, traffic sign, bus, rider]]
  method.name: [mic, dacs, squall]
  stages: [[night], [rain], [fog], [snow]]
