# Int8 weights, activations scaled on each call, with parameters that are safe on this CPU.
name: dynamic_int8
