"""Metrics, confidence intervals and calibration, computed from per-sample predictions."""
