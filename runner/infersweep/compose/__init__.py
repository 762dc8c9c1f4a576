"""Turns the command line and YAML files into manifests. Only this package uses Hydra."""
