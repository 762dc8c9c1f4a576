# Every backend side by side, in fp32. Any other model will do: add model=resnet50.
model: distilbert_sst2

mlflow:
  experiment: backends

hydra:
  sweeper:
    params:
      backend: pytorch,onnxruntime,openvino,tvm
