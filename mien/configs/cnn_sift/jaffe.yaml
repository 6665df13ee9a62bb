# The paper's settings for JAFFE. Used alone, this trains C2; after a member's --config, that member.
base: base.yaml
data:
  dataset: jaffe
  batch_size: 32
  test_fraction: 0.2  # one of the paper's five folds
trainer:
  max_epochs: 20
