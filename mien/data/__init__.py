"""From files to a decoded, grouped and split dataset, and its batches."""
