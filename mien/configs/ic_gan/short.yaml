# IC-GAN and its baselines on two cores, with as many FER2013 images as the paper's dataset has.
base: base.yaml
model:
  lr: 0.003
  warmup: 50
  cooldown: 0.5
  test_view: mirror
data:
  dataset: fer2013
  cap: 4500
  size: 64
  grey: true
  warp: {scale: 0.08, shift: 0.05, flip: true}
trainer:
  max_epochs: 40
