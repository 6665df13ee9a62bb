# A single-stage detector on a pretrained ResNet-18, for a few hundred annotated images.
base: base.yaml
module: dense
model:
  backbone: resnet18.a1_in1k
  width: 64
  lr: 0.01
  adam_lr: 0.0003
  warmup: 20
  cooldown: 1.0
data:
  size: 320
  batch_size: 16
  scenes: 4
  val_fraction: 0.15
trainer:
  max_epochs: 16
