# The second stage of the pretrained `faces`: fine-tunes a run of smtcnn/faces (--init_from) on the
# output of scripts/add_face_crops.py.
base: faces.yaml
model:
  lr: 0.008
  adam_lr: 0.002
trainer:
  max_epochs: 15
