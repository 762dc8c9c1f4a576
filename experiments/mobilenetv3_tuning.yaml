# What do tuning trials buy on a MobileNetV3? Bring any ONNX file of one, at any size:
#   make sweep EXPERIMENT=mobilenetv3_tuning ARGS='model.source=net.onnx input_shape=1x3x224x224'
# A file with a fixed shape needs no input_shape.
backend: tvm

mlflow:
  experiment: mobilenetv3_tuning

hydra:
  sweeper:
    params:
      tuning.trials: 0,200,1500
