"""Runs a sweep on many machines, through any of Hydra's launchers and a shared output_dir.

The sweep is planned and finished where it started. In between, each job is sent to a node, and is
timed there beside a baseline of its own.
"""
