"""One reader per on-disk dataset layout."""
