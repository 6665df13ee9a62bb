# Sweeps the epochs between increases of gamma, on validation data. Combines like study_gamma.yaml.
base: resnet50.yaml
sweeps:
  N:
    trainer.callbacks.0.init_args.every: [5, 10, 15, 20]
