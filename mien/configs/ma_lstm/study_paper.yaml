# The paper's comparison at full size, meant for GPUs. Add --data.detector RUN.
base: base.yaml
data:
  folds: 5
variants:
  MA-LSTM: {base: paper.yaml}
  No attention: {base: paper.yaml, model: {attention: false}}
  LBP-TOP: {base: lbp_top.yaml}
  HOG-TOP: {base: hog_top.yaml}
  ELRCN: {base: elrcn.yaml}
  STC-NLSTM: {base: stc_nlstm.yaml}
