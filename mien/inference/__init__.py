"""Prediction on images and video. It imports torch only for a checkpoint."""
