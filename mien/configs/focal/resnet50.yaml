# The paper's model 8.
base: base.yaml
model:
  backbone: resnet50.a1_in1k
