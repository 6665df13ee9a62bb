"""The Python API for training and evaluation."""
