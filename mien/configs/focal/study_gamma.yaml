# Sweeps a constant gamma without class weights, on validation data.
# The paper does this on FI: add --config focal/fi. For AlexNet, add --config focal/alexnet.
base: resnet50.yaml
model:
  class_weights: false
trainer:
  callbacks: []
sweeps:
  gamma:
    model.gamma: [1.0, 1.2, 1.4, 1.6, 1.8, 2.0, 2.2, 2.4, 2.6, 2.8, 3.0]
