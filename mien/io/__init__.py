"""Images, video, CSV files, atomic writes and the array cache."""
