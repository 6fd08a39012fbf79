# The continual experiment of Yang et al. on BDD-3, in both orders.
base: bdd3-mic
# As in the public MIC code. With frozen BatchNorm statistics, plain MIC does not forget.
batch_norm: batch
sweep:
  retention: [none, paper, squall]
  stages: [[night, rain, snow], [snow, rain, night]]
  seed: [0, 1, 2]
