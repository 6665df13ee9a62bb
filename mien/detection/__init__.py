"""Face detection, tracking and cropping, without torch."""
