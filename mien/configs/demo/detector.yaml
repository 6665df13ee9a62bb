# A detector for the synthetic pigs, which trains in seconds.
base: smtcnn/faces
model:
  warmup: 10
data:
  size: 160
  scene: 64
  smallest: 16
  batch_size: 32
  test_fraction: 0.2
trainer:
  max_epochs: 12
