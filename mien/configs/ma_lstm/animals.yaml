# For a few hundred clips: the paper's head on a pretrained backbone. Add --data.detector RUN.
base: augmented.yaml
model:
  backbone: resnet18.a1_in1k
  backbone_lr: 0
  motion: true
  plain_epochs: 2
  optimizer: adamw
  lr: 0.001
  weight_decay: 0.05
  warmup: 10
  cooldown: 1.0
  smoothing: 0.1
  test_view: mirror
data:
  size: 112
  batch_size: 8
  warp: {scale: 0.1, shift: 0.06}
trainer:
  max_epochs: 8
