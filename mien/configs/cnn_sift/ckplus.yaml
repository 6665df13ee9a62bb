# The paper's settings for CK+. Used alone, this trains C2; after a member's --config, that member.
base: base.yaml
data:
  dataset: ckplus
  exclude: [contempt]
  batch_size: 32
  test_fraction: 0.1  # one of the paper's ten folds
trainer:
  max_epochs: 20
