module: cnn_sift
datamodule: expression
seed_everything: 0
init_from: null
model:
  dropout:
  - 0.1
  - 0.1
  - 0.4
  codebook_size: 0
  widths:
  - 2
  - 2
  - 2
  hidden: 4
  sift_hidden: 4096
  dense_dropout: 0.5
  sift_penalty: 0.01
  convs:
  - 2
  - 2
  - 2
  dense_layers: 1
  leak: 0.05
  init: uniform
  optimizer: adam
  test_view: plain
  gamma: 0.0
  class_weights: false
  smoothing: 0.0
  distil: 0.0
  lr: 0.002
  cooldown: 0.0
  cooldown_to: 0.0
  keep: val_loss
  warmup: 0
data:
  size: 48
  grey: true
  root: patterns
  dataset: fer2013
  exclude: null
  group_pattern: null
  detector: auto
  margin: 0.1
  unreadable: refuse
  protocol: default
  copies: identical
  val_fraction: 0.1
  test_fraction: 0.2
  split_seed: 0
  folds: 2
  repeats: 1
  fold: 0
  train_size: null
  val_size: null
  batch_size: 4
  warp:
    rotate: 10.0
    scale: 0.1
    shift: 0.08
    flip: true
    erase: 0.0
  transforms: null
  num_workers: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: false
  callbacks:
  - class_path: callbacks.loss_spike.LossSpike
    init_args:
      rise: 0.1
      factor: 0.9
      floor: 0.0001
      nan_retries: 3
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  profiler: null
  detect_anomaly: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: true
  model_registry: null
