"""Handcrafted image and video features."""
