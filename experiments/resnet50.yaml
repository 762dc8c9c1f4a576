# ResNet-50 on three backends.
# Data: the ILSVRC 2012 validation set (Russakovsky et al. 2015), https://image-net.org/, as a
# CSV with the columns image and label (the class number), or as a folder for each class.
#   make sweep EXPERIMENT=resnet50 ARGS='dataset.path=val.csv dataset.limit=200'
model: resnet50

mlflow:
  experiment: resnet50

hydra:
  sweeper:
    params:
      backend: pytorch,onnxruntime,tvm
