# Does ONNX Runtime speed up fine-tuning? Times forward, backward and an AdamW update.
# It needs `make training-env`. Add dataset.path=train.tsv to train on your own first batch.
model: distilbert_sst2
backend: onnxruntime_training
input_shape: 8x64

measure:
  scope: training_step

mlflow:
  experiment: training
