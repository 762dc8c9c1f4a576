# Optimum's dynamic preset: unsigned full-range weights, per channel.
name: avx2
