# Not in the paper: any timm backbone, fine-tuned by AdamW, for any task.
module: focal
datamodule: image_emotion
model:
  backbone: resnet18.a1_in1k
  finetune: true
  adamw: true
  lr: 0.003
  backbone_lr: 0.0005
  weight_decay: 0.05
  warmup: 10
  cooldown: 0.5
  keep: val_loss
data:
  dataset: artphoto
  size: null  # that of the backbone
  crop: true
  batch_size: 32
  warp: {scale: 0.1, shift: 0.05, flip: true}
trainer:
  max_epochs: 10
