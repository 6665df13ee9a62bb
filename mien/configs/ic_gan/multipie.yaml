# The paper's second experiment: Multi-PIE alone, which has no label that maps to "anxious".
base: paper.yaml
data:
  sources: {jaffe: null, web: null}
  exclude: [anxious]
