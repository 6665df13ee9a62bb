# A narrow S member for the demo's synthetic faces.
base: cnn.yaml
model:
  codebook_size: 32
  sift_hidden: 64
