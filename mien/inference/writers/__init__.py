"""The outputs of `predict`: records, annotated media and timelines."""
