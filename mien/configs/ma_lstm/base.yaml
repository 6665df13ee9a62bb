# Shared by the clip models. The last epoch is kept, so there is no model selection.
module: ma_lstm
datamodule: pig_clips
model:
  keep: last
