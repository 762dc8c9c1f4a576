# @package _global_
# torch.compile, with frozen weights. It needs a C++ compiler.
optimization: compile
