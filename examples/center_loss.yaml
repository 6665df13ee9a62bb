model:
  class_path: examples.center_loss.CenterLoss
  init_args: {lr: 0.003, cooldown: 0.5}
datamodule: expression
data:
  dataset: fer2013
  warp: {rotate: 10, shift: 0.05, flip: true}
trainer:
  max_epochs: 10
