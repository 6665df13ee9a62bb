# The first stage of the pretrained `ferplus`. Ten votes per image give soft labels, which reduce
# overfitting.
base: best.yaml
model:
  smoothing: 0.0
  distil: 0.0
data:
  dataset: ferplus
trainer:
  max_epochs: 44
