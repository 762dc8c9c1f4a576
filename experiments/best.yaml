# Which way is best for my model? Tries the contenders of every installed backend, and times
# them from raw input to answer on your own examples.
#   infersweep experiment=best model.source=FOLDER dataset.path=dev.tsv calibration.path=train.tsv
# calibration.path is optional; it adds quantization=auto and static int8. For an ONNX file with
# no task, add measure.scope=model.
contenders: true

measure:
  scope: pipeline

mlflow:
  experiment: best
