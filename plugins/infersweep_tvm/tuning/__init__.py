"""Searches each kernel's schedules, then confirms the best of them in the whole model."""
