# The second stage of the pretrained `ferplus_small`: fine-tunes a run of fast/ferplus_small
# (--init_from), with a milder form of the camera artifacts in fast/ferplus_video.
base: ferplus_small.yaml
model:
  lr: 0.012
  adam_lr: 0.002
data:
  transforms:
    - OneOf:
        p: 0.25
        transforms:
          - RandomGamma: {gamma_limit: [45, 220]}
          - PlasmaShadow: {shadow_intensity_range: [0.5, 0.95], plasma_size: 32, roughness: 0.3}
          - GaussianBlur: {sigma_limit: [0.5, 1.4]}
          - Downscale: {scale_range: [0.35, 0.7], interpolation_pair: {downscale: 3, upscale: 1}}
          - GaussNoise: {std_range: [0.01, 0.04]}
          - ImageCompression: {quality_range: [20, 70]}
trainer:
  max_epochs: 38
