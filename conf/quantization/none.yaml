# Weights and arithmetic stay in floating point.
name: none
