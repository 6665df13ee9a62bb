"""Frame extraction and clip cutting for long recordings."""
