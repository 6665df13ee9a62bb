# The paper's Subnet3 baseline: SGD, with the learning rate decaying from 0.01 to 0.001.
base: base.yaml
model:
  convs: [1, 2, 2]
  hidden: 4096
  dense_layers: 2
  leak: 0
  dropout: [0, 0, 0]
  dense_dropout: 0
  init: normal
  optimizer: sgd
  lr: 0.01
  cooldown: 1
  cooldown_to: 0.1
data:
  batch_size: 100
trainer:
  max_epochs: 100
  callbacks: []
