# The paper's size: about 300 G multiply-adds per clip, meant for GPUs.
# Gradient accumulation gives an effective batch size of 32.
base: augmented.yaml
model:
  lr: 0.01
data:
  batch_size: 4
trainer:
  max_epochs: 200
  accumulate_grad_batches: 8
