"""NumPy operations on bounding boxes."""
