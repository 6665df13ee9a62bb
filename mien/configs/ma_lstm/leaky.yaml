# `people` under the paper's protocol, which leaks: seven variants of each clip, then random folds.
base: people.yaml
model:
  plain_epochs: 1
data:
  protocol: paper
trainer:
  max_epochs: 2  # each has seven times as many clips
