# DETR on three backends. Its backbone needs: pip install 'infersweep[timm]'
# Data: COCO annotations (Lin et al. 2014), a YOLO folder, or just images.
#   make sweep EXPERIMENT=detection ARGS='dataset.path=instances_val2017.json dataset.limit=50'
model:
  source: facebook/detr-resnet-50

mlflow:
  experiment: detection

hydra:
  sweeper:
    params:
      backend: onnxruntime,openvino,tvm
