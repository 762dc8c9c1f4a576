# One artifact for batches of 1, 2 and 4: the weights are stored once, and each gear gets a row.
model: resnet50
baseline: onnxruntime
dynamic_dims: [1, 2, 4]

mlflow:
  experiment: resnet50_gears

hydra:
  sweeper:
    params:
      backend: tvm,openvino
