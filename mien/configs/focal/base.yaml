# Shared by the paper's models, with settings for ArtPhoto and the proposed loss.
module: focal
datamodule: image_emotion
model:
  lr: 0.001
  momentum: 0.9
  gamma: 1.6
  class_weights: true
  keep: last  # the small datasets have too few validation images for model selection
data:
  dataset: artphoto
  batch_size: 64
trainer:
  max_epochs: 100
  callbacks:
    - class_path: mien.callbacks.gamma_schedule.GammaSchedule
      init_args: {every: 10, steps: 5}
