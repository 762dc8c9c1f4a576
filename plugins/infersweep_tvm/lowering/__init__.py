"""Fuses the graph's nodes, and chooses a kernel for each group."""
