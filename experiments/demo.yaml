# Which way of running DistilBERT is fastest here and still right?
model: distilbert_sst2
input_shape: 1x128

dataset:
  path: ${shipped:data/sentiment.tsv}   # sentences written for this project, model-labelled

mlflow:
  experiment: demo

hydra:
  sweeper:
    params:
      backend: pytorch,onnxruntime,tvm
      quantization: none,dynamic_int8
