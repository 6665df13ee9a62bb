# Shared by IC-GAN and its baselines: the paper's classes, augmentation and training settings.
module: ic_gan
datamodule: intra_class
model:
  lr: 0.0002
  keep: val_accuracy
data:
  size: 256
  batch_size: 64
  labels:
    disgust: disgust
    happiness: happiness
    neutral: neutral
    sadness: anxious  # no public dataset has "anxious"; docs/ic-gan.md explains this mapping
    surprise: surprise_or_fear
    fear: surprise_or_fear
    anger: null
    contempt: null
    scream: null
    squint: null
  transforms:
    - Rotate: {limit: 15, border_mode: 1, p: 1}
    - ColorJitter: {hue: 0.05, saturation: 0.3, brightness: 0.3, contrast: 0, p: 1}
trainer:
  max_epochs: 400
