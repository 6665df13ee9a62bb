# The paper's comparison on FER2013: six members, three ensembles and two baselines.
base: base.yaml
variants:
  # Different seeds make the members more diverse, which improves the ensemble.
  C1: {base: c1.yaml, seed_everything: 1}
  C2: {base: c2.yaml, seed_everything: 2}
  C3: {base: c3.yaml, seed_everything: 3}
  S1: {base: s1.yaml, seed_everything: 4}
  S2: {base: s2.yaml, seed_everything: 5}
  S3: {base: s3.yaml, seed_everything: 6}
  Plain CNN: {base: plain_cnn.yaml}
  Subnet3: {base: subnet3.yaml}
ensembles:
  CNN-ONLY: [C1, C2, C3]
  CNN-SIFT: [S1, S2, S3]
  CNN-SIFT-AVG: [C1, C2, C3, S1, S2, S3]
contrasts:
  CNN-SIFT against CNN-ONLY: {CNN-SIFT: 1, CNN-ONLY: -1}
  CNN-SIFT-AVG against CNN-ONLY: {CNN-SIFT-AVG: 1, CNN-ONLY: -1}
  CNN-SIFT-AVG against Plain CNN: {CNN-SIFT-AVG: 1, Plain CNN: -1}
  CNN-SIFT-AVG against Subnet3: {CNN-SIFT-AVG: 1, Subnet3: -1}
