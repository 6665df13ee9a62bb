# A narrow IC-GAN for the demo's synthetic faces.
base: ic_gan/small
model:
  width: 8
  latent: 16
  lr: 0.003
  warmup: 0
data:
  size: 32
  batch_size: 16
trainer:
  max_epochs: 20
