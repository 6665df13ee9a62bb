# The second stage of the pretrained `ferplus`: fine-tunes a run of fast/ferplus (--init_from), with
# augmentation that simulates camera artifacts and misaligned detector crops.
base: ferplus.yaml
model:
  lr: 0.015
  adam_lr: 0.002
data:
  warp: {rotate: 15, scale: 0.2, shift: 0.1, erase: 0.3}
  transforms:
    - OneOf:
        p: 0.35
        transforms:
          - RandomGamma: {gamma_limit: [45, 220]}
          - RandomBrightnessContrast: {brightness_limit: [-0.25, 0.3], contrast_limit: [-0.6, 0.6]}
          - PlasmaShadow: {shadow_intensity_range: [0.5, 0.95], plasma_size: 32, roughness: 0.3}
    - OneOf:
        p: 0.3
        transforms:
          - GaussianBlur: {sigma_limit: [0.5, 1.6]}
          - MotionBlur: {blur_limit: [3, 7]}
          # Area downsampling and bilinear upsampling simulate a distant face.
          - Downscale: {scale_range: [0.3, 0.7], interpolation_pair: {downscale: 3, upscale: 1}}
    - GaussNoise: {std_range: [0.01, 0.05], p: 0.12}
    - ImageCompression: {quality_range: [20, 70], p: 0.12}
trainer:
  max_epochs: 34
