# Fine-tunes the pretrained `ferplus` on a few hundred faces in class directories.
base: best.yaml
init_from: ferplus
model:
  lr: 0.004
  adam_lr: 0.002
  warmup: 10
  distil: 0.0
data:
  dataset: folder
  batch_size: 32
trainer:
  max_epochs: 15
