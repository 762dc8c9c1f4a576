"""Finds the model that a manifest names, and the shapes that it can take."""
