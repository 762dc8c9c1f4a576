# Int8 weights and activations, with ranges from calibration.path and a recipe that is safe here.
name: static_int8
