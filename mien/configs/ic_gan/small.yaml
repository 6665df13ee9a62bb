# An IC-GAN that trains in under half an hour on two cores.
base: short.yaml
model:
  width: 16
  class_weight: 50  # equal to the reconstruction weight, or a short run underfits the classes
trainer:
  max_epochs: 100
