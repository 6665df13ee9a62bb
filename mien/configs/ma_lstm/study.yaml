# The paper's comparison on clips of people, scaled down for two cores.
base: base.yaml
data:
  folds: 5
  detector: faces
  size: 48
  grey: true
variants:
  MA-LSTM: {base: people.yaml}
  No attention: {base: people.yaml, model: {attention: false}}
  No motion: {base: people.yaml, model: {motion: false}}
  LBP-TOP: {base: lbp_top.yaml, data: {size: 48}}
  HOG-TOP: {base: hog_top.yaml, data: {size: 48}}
  ELRCN:
    base: elrcn.yaml
    model: {width: 8, dense: 128, hidden: 128, lr: 0.001, cooldown: 0.5}
    data: {frames: 16}
    trainer: {max_epochs: 15}
  STC-NLSTM:
    base: stc_nlstm.yaml
    model: {widths: [8, 16, 32, 64], optimizer: adamw, lr: 0.002, cooldown: 0.5}
    data: {size: 48, batch_size: 8}
    trainer: {max_epochs: 15}
