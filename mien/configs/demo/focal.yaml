# The paper's loss and gamma schedule, on a small network from scratch, so nothing is downloaded.
base: fast/quick
datamodule: image_emotion
model:
  stem: 16
  widths: [16, 16]
  warmup: 0
  smoothing: 0.0
  gamma: 1.6
  class_weights: true
data:
  dataset: artphoto
  size: 32
  batch_size: 16
trainer:
  max_epochs: 15
  callbacks:
    - class_path: mien.callbacks.gamma_schedule.GammaSchedule
      init_args: {every: 2}
