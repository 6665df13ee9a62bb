# The paper's plain CNN baseline: one convolution for each stage, ReLU, no dropout.
base: base.yaml
model:
  convs: [1, 1, 1]
  leak: 0
  dropout: [0, 0, 0]
  dense_dropout: 0
  lr: 0.001
data:
  batch_size: 128
trainer:
  max_steps: 1001
  max_epochs: -1
  callbacks: []
