# For a few hundred clips of people: the paper's head on the pretrained `ferplus` and `faces`.
base: animals.yaml
init_from: ferplus
data:
  detector: faces
  size: 48
  grey: true
