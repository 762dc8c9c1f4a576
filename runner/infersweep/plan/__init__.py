"""Turns manifests into jobs, and checks every input before any work starts."""
