base: base.yaml
module: top_svm
data:
  size: 128
  grey: true
trainer:
  max_epochs: 1
