# Only the studio source of mix.yaml, cross-validated by actor. It has no disgust.
base: short.yaml
data:
  exclude: [disgust]
  folds: 3
  sources:
    studio: {dataset: folder, group_pattern: '/(\d+)-'}
