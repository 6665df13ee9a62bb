# The paper's sweep of the latent dimension.
base: small.yaml
metric: auc
sweeps:
  latent:
    model.latent: [32, 100, 256, 512, 1024]
