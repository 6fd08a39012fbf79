# For `squall pretrain`: generated scenes. No downloads.
base: demo
classes: scenes
source: {scenes: 240, val: &val {scenes: 32, offset: 9000}}
targets:
  - {name: night, weather: night, scenes: 48, offset: 1000, val: *val}
  - {name: rain, weather: rain, scenes: 48, offset: 2000, val: *val}
  - {name: fog, weather: fog, scenes: 48, offset: 3000, val: *val}
  - {name: snow, weather: snow, scenes: 48, offset: 4000, val: *val}
steps: 100
eval_every: null
# With `retention: squall`, the ranking affects the rewards too little to learn from.
retention: none
agent:
  name: heuscm
  pretrained: false
  temperature: 1
  learning_rate: 0.005
  entropy_bonus: 0.003
