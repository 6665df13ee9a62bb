# The paper's MA-LSTM, narrow and on small synthetic clips.
base: ma_lstm/base
model:
  widths: [8, 8, 16, 16]
  hidden: 16
  plain_epochs: 2
  optimizer: adamw
  lr: 0.01
  cooldown: 0.5
data:
  size: 32
  frames: 8
  batch_size: 8
trainer:
  max_epochs: 20
