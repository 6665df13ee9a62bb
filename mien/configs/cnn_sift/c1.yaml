base: base.yaml
model:
  dropout: [0.25, 0.0, 0.5]
