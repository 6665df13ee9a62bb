# An expression model that trains from scratch in 45 minutes on two cores, with self-distillation.
base: quick.yaml
model:
  layout: fine
  lr: 0.025
  warmup: 50
  cooldown: 1.0
  distil: 0.6
data:
  warp: {rotate: 12, scale: 0.12, shift: 0.08, erase: 0.5}
trainer:
  max_epochs: 64
