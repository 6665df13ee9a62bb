# The paper's model 4, on torchvision's AlexNet.
base: base.yaml
model:
  backbone: alexnet
  gamma: 1.8
data:
  size: 227
