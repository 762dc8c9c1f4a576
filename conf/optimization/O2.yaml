# @package _global_
# O1, the extended fusions and the transformer fusions.
optimization: O2
