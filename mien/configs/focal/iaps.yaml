# The IAPS subset. Pass it after a model's --config.
base: base.yaml
data:
  dataset: iaps
