# @package _global_
# Our own rewrites, which change no output: no work on values that nothing reads.
optimization: exact
