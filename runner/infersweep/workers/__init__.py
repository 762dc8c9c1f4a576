"""Runs functions in other processes, so that a crash, a hang or a leak costs only one call."""
