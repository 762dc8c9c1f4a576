"""Building blocks for every layer: hashes, files, locks, hardware and statistics."""
