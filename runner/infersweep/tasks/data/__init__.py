"""Reads users' files of examples."""
