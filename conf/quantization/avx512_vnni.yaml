# Optimum's dynamic preset: signed full-range weights, per channel. Saturates without VNNI.
name: avx512_vnni
