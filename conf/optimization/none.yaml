# @package _global_
# No offline rewrite. The runtime keeps its own defaults.
optimization: none
