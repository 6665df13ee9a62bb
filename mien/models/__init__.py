"""Networks, losses and optimizers, without a training loop."""
