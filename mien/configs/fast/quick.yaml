# An expression model that trains from scratch in minutes.
module: fast
datamodule: expression
model:
  lr: 0.03
  warmup: 30
  cooldown: 0.7
  smoothing: 0.1
  keep: last
  test_view: mirror
data:
  dataset: fer2013
  batch_size: 256
  warp: {rotate: 4, scale: 0.04, shift: 0.04, flip: true}
trainer:
  max_epochs: 8
