# The first stage of the pretrained `ferplus_small`: a quarter of the multiply-adds of `ferplus`,
# and no test-time augmentation.
base: ferplus.yaml
model:
  stem: 16
  widths: [32, 64, 128]
  test_view: plain
data:
  warp: {rotate: 12, scale: 0.15, shift: 0.08, erase: 0.3}
trainer:
  max_epochs: 42
