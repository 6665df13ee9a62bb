# fast/best on larger images, with stronger augmentation for a longer schedule. Twice the compute.
# This exact schedule has never been run; see docs/fast.md.
base: best.yaml
data:
  size: 64
  warp: {rotate: 18, scale: 0.18, shift: 0.11, erase: 0.6}
  transforms:
    - RandomGamma: {gamma_limit: [55, 180], p: 0.5}
trainer:
  max_epochs: 72
