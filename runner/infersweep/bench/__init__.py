"""What a worker does with a built model: check it, score it, time it and profile it."""
