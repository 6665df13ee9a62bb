# Shared by the detectors: Pascal VOC annotations, with geometric and photometric augmentation.
module: smtcnn
datamodule: face_boxes
model:
  keep: last
data:
  warp: {rotate: 15, scale: 0.1, flip: true}
  transforms:
    - RandomBrightnessContrast: {brightness_limit: 0.25, contrast_limit: [-0.5, 0.3], p: 0.8}
    - RandomGamma: {gamma_limit: [60, 160], p: 0.4}
    - GaussianBlur: {sigma_limit: [0.5, 1.5], p: 0.2}
