# A Weights & Biases hyperparameter sweep, on validation data:
#   wandb sweep configs/wandb/sweep.yaml
#   MIEN_DATA=FER2013_DIR wandb agent SWEEP_ID
method: bayes
run_cap: 30
metric: {name: val/accuracy, goal: maximize}
parameters:
  model.lr: {distribution: log_uniform_values, min: 0.0001, max: 0.002}
  model.dense_dropout: {distribution: uniform, min: 0.2, max: 0.6}
  data.batch_size: {values: [64, 128]}
command:
  - mien
  - fit
  - --config=cnn_sift/c2
  - --config=cnn_sift/short
  - --wandb=online
  - --data.root
  - ${envvar:MIEN_DATA}
  - ${args}
