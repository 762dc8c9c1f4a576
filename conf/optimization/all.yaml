# @package _global_
# ONNX Runtime's level 99: O2 and the layout changes for this CPU.
optimization: all
