"""Hardware settings, worker processes and thread pools."""
