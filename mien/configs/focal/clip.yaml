# Not in the paper: CLIP's image encoder, with a head initialized from the class names' embeddings.
base: base.yaml
model:
  backbone: vit_base_patch16_clip_quickgelu_224.openai
  prompts:
    - a photo that evokes {}.
    - an image that conveys a feeling of {}.
    - an image of {}.
    - "{}"
  gamma: 0
  standardise: true
  weight_decay: 0.6  # about 350 divided by the number of training images
  cooldown: 0.5
data:
  crop: true
