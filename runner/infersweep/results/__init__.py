"""What a sweep stores about its jobs, and the verdict that follows from it."""
