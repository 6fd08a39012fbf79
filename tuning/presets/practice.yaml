# The episodes and the agent for `squall pretrain`. Add data whose targets have a labelled `val`.
reward: {name: oracle-iou, frames: 12}
retention: none
steps: 32
steps_per_decision: 8
agent:
  name: heuscm
  pretrained: false
  alpha: 1
  decisions_per_update: 4
  gamma: 0.9
  gae_lambda: 1
  temperature: 1
  learning_rate: 0.01
  entropy_bonus: 0.003
