# The paper's comparison on CK+, in 10-fold cross-validation by subject.
base: [study.yaml, ckplus.yaml]
data:
  folds: 10
