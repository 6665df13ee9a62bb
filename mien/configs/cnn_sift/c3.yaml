base: base.yaml
model:
  dropout: [0.1, 0.1, 0.3]
