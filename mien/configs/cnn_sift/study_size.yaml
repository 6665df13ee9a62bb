# Tests the paper's main claim, that SIFT helps more on a smaller training set.
# S2 is C2 plus SIFT. Batch size and learning rate are the paper's for its small datasets.
base: short.yaml
seeds: [0, 1, 2]
model:
  keep: val_accuracy
data:
  batch_size: 32
  val_size: 500
trainer:
  callbacks: []  # on so few images, validation loss rises while accuracy still improves
variants:
  C2 on 300: {base: c2.yaml, data: {train_size: 300}, trainer: {max_epochs: 40}}
  S2 on 300: {base: s2.yaml, data: {train_size: 300}, trainer: {max_epochs: 40}}
  C2 on 3000: {base: c2.yaml, data: {train_size: 3000}, trainer: {max_epochs: 15}}
  S2 on 3000: {base: s2.yaml, data: {train_size: 3000}, trainer: {max_epochs: 15}}
contrasts:
  SIFT on 300: {S2 on 300: 1, C2 on 300: -1}
  SIFT on 3000: {S2 on 3000: 1, C2 on 3000: -1}
  SIFT on 300 against SIFT on 3000: {S2 on 300: 1, C2 on 300: -1, S2 on 3000: -1, C2 on 3000: 1}
