# Shared by all six members: the paper's settings for FER2013.
module: cnn_sift
datamodule: expression
model:
  lr: 0.0005  # the printed 0.01 diverges; see as_printed.yaml
  keep: val_loss
data:
  dataset: fer2013
  batch_size: 128
  warp: {rotate: 10, scale: 0.1, shift: 0.08, flip: true}
trainer:
  max_epochs: 300
  callbacks:
    - class_path: mien.callbacks.loss_spike.LossSpike
      init_args: {rise: 0.1, factor: 0.9, floor: 0.0001}
