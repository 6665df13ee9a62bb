# A narrow C member for the demo's synthetic faces.
base: ../cnn_sift/c2.yaml
model:
  widths: [8, 16, 32]
  hidden: 64
  lr: 0.002
data:
  batch_size: 32
trainer:
  max_epochs: 8
