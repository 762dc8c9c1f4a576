# Does int8 keep DINOv2's embeddings of your images?
#   make sweep EXPERIMENT=image_embeddings ARGS='dataset.path=photos'
model:
  source: facebook/dinov2-small

mlflow:
  experiment: image_embeddings

hydra:
  sweeper:
    params:
      backend: onnxruntime,tvm
      quantization: none,dynamic_int8
