# A short schedule for two CPU cores. Pass it after a member's --config.
# A short run gains from learning-rate decay, weaker augmentation and test-time augmentation; the
# paper has none of these.
base: base.yaml
model:
  cooldown: 0.4
  test_view: mirror
data:
  warp: {rotate: 5, scale: 0.05, shift: 0.04}
trainer:
  max_epochs: 10
