# The first stage of the pretrained `faces`: a small detector, from scratch. It uses grayscale because
# most of its color training images show masks, a spurious correlation that it must not learn.
base: base.yaml
module: dense
model:
  lr: 0.02
  warmup: 50
  cooldown: 1.0
  compact: true
  roll: true
  width: 32
data:
  size: 1024
  grey: true
  smallest: 10
  scene: 128
  batch_size: 64
  scenes: 8
  test_fraction: 0
  warp: {rotate: 55}
  upright: 0.6
trainer:
  max_epochs: 44
