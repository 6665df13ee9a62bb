base: augmented.yaml
module: stc_nlstm
model:
  lr: 0.01
data:
  size: 64
  batch_size: 32
trainer:
  max_epochs: 200
