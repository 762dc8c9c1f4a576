# A YOLOX file whose boxes are decoded in the graph. The data names its classes.
#   make sweep EXPERIMENT=yolox ARGS='model.source=yolox.onnx dataset.path=instances_val2017.json'
# For Ultralytics' files, use: image: {pad: true, fill: 114, mean: 0, std: 1}
model:
  task: object-detection
  image: {pad: true, fill: 114, centered: false, bgr: true, mean: 0, std: 0.00392157}

mlflow:
  experiment: yolox

hydra:
  sweeper:
    params:
      backend: onnxruntime,openvino,tvm
