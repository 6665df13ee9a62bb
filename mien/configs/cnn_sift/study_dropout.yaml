# Sweeps each stage's dropout, with the other two as in C2. For another dataset,
# add --config cnn_sift/ckplus --folds 10, or --config cnn_sift/jaffe --folds 5.
base: c2.yaml
sweeps:
  p1: {model.dropout.0: &rates [0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5]}
  p2: {model.dropout.1: *rates}
  p3: {model.dropout.2: *rates}
