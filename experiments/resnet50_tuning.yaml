# What do tuning trials buy on ResNet-50? The three jobs share one search of 1,500 trials.
model: resnet50
backend: tvm
baseline: onnxruntime

mlflow:
  experiment: resnet50_tuning

hydra:
  sweeper:
    params:
      tuning.trials: 0,200,1500
