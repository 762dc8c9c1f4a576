# @package _global_
# Level 99: O2 and the layout changes for this CPU.
optimization: all
