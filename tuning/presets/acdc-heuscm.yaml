# HeuSCM on Cityscapes → ACDC as one target, over its baseline Refign, with DAFormer.
base: daformer
targets:
  - {name: acdc, dataset: acdc}
method: {name: refign, ignored_rows: [0, 0]}
# As in the paper, the agent is trained within the run, and its ranking only selects what is pasted.
agent: {name: heuscm, pretrained: false, temperature: 1, offsets: false}
min_loss_weight: 1
reward: prototypes
steps: 60000
sweep:
  agent: [none, heuscm]
