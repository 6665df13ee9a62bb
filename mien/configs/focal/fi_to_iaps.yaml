# As fi_to_artphoto.yaml, on the IAPS subset.
base: [fi_to_artphoto.yaml, iaps.yaml]
