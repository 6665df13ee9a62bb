base: c2.yaml
model:
  codebook_size: 256
