"""Building blocks that know nothing of models: records, hashes, files, locks and statistics."""
