# @package _global_
# infersweep's rewrites, which change no output: they skip values that no output reads.
optimization: exact
