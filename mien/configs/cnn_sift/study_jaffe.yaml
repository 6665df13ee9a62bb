# The paper's comparison on JAFFE, in 5-fold cross-validation by subject.
base: [study.yaml, jaffe.yaml]
data:
  folds: 5
