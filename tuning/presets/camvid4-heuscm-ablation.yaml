# HeuSCM's three components, each on or off, learning from scratch as in the paper.
base: camvid4
method: mic
retention: paper
agent: {name: heuscm, pretrained: false, temperature: 1, offsets: false}
min_loss_weight: 1
reward: prototypes
sweep:
  agent.state_encoder: [false, true]
  agent.key_features: [false, true]
  agent.fair_gradient: [false, true]
  seed: [0, 1, 2]
