# FI (LDDEFC), split about 80:5:15. Pass it after a model's --config.
base: base.yaml
model:
  keep: val_accuracy
data:
  dataset: fi
  unreadable: skip  # many of its files are truncated
  test_fraction: 0.15
  val_fraction: 0.06
