# The paper's transfer learning: the last layer of a run on FI, fine-tuned on ArtPhoto. --init_from
# names another run. Used alone, this trains ResNet-50; after a model's --config, that model.
base: base.yaml
init_from: checkpoints/fi
