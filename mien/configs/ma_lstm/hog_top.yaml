base: lbp_top.yaml
model:
  descriptor: hog
  degree: 1
