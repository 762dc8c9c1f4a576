# @package _global_
# O2 with an approximate GELU. Lossy: it needs a data set to be recommended.
optimization: O3
