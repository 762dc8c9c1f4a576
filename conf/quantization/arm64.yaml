# Optimum's dynamic preset: signed full-range weights, per channel.
name: arm64
