# The classes of the MA-LSTM paper (Wen et al. 2021). Define each for your raters in a copy.
classes: [anger, fear, happy, calm]
