# The paper's three networks, at its sizes and on its mixed dataset.
base: paper.yaml
variants:
  IC-GAN: {}
  DBN: {module: dbn, data: {size: 64, grey: true}}
  GoogLeNet: {module: googlenet}
