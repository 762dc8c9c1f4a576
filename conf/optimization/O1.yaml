# @package _global_
# Constant folding and removal of redundant nodes.
optimization: O1
