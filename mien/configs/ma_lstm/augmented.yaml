# The paper's brightness, flip and rotation augmentation, sampled once per clip.
base: base.yaml
data:
  transforms:
    - RandomBrightnessContrast: {brightness_limit: 0, contrast_limit: 0.5, p: 0.5}
  warp: {rotate: 10, flip: true}
