"""Runs jobs: builds, checks, scores and times them."""
