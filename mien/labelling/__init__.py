"""Getting labels for recordings: proposed boxes, clips along tracks, and the scoring page."""
