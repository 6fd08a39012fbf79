# `small`, distilled from a DINOv2-S that the same command trains. Only the ResNet-18 is deployed.
base: small
guide: {base: small-dinov2}
# The guide's labels are constant, which allows a higher learning rate.
optimizer: {learning_rate: 6.0e-4}
retention: squall
