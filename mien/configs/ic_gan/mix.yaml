# Web and studio faces. The root contains fer2013/, and studio/ from benchmarks/studio.py.
base: short.yaml
data:
  sources:
    fer2013: {dataset: fer2013, cap: 3500}
    studio: {dataset: folder, group_pattern: '/(\d+)-'}
