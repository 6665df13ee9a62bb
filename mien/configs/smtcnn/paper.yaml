# The paper's P-Net and R-Net, 30 epochs each, on batches of 256 windows.
base: base.yaml
model:
  lr: 0.01
data:
  size: 320
  batch_size: 16
  scenes: 4
trainer:
  max_epochs: 60
