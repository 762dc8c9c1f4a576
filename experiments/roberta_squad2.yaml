# What do ONNX Runtime's level 99 and per-channel int8 do to RoBERTa's latency, size and F1?
# Data: the SQuAD 2.0 dev set (Rajpurkar et al. 2018), https://rajpurkar.github.io/SQuAD-explorer/
#   make sweep EXPERIMENT=roberta_squad2 ARGS='dataset.path=dev-v2.0.json dataset.limit=300'
model: roberta_squad2

quantization:
  per_channel: true

mlflow:
  experiment: roberta_squad2

hydra:
  sweeper:
    params:
      optimization: none,all
      quantization: none,avx512_vnni
