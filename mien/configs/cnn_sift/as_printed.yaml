# The paper's printed settings: learning rate 0.01, no augmentation, the unmodified official split.
# Used alone, this trains C2; after another member's --config, that member.
base: base.yaml
model:
  lr: 0.01
data:
  warp: {rotate: 0, scale: 0, shift: 0, flip: false}
  protocol: paper
