# HeuSCM's ablation: each of the three components on or off, with HRDA.
base: acdc-heuscm-hrda
sweep:
  agent: [none, heuscm]
  agent.state_encoder: [false, true]
  agent.key_features: [false, true]
  agent.fair_gradient: [false, true]
