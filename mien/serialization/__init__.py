"""Checkpoints, ONNX files, configs, and the migrations of their formats."""
