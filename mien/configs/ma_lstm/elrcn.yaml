# Full size, meant for GPUs. Eleven frames give its ten optical flow fields.
base: base.yaml
module: elrcn
model:
  lr: 1e-5
data:
  grey: true
  frames: 11
  batch_size: 8
trainer:
  max_epochs: 100
