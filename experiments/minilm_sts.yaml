# Does int8 keep a sentence encoder's ranking of pairs?
# Data: the STS benchmark (Cer et al. 2017), or any table of two texts and a score.
#   make sweep EXPERIMENT=minilm_sts ARGS='dataset.path=stsb-en-dev.csv'
model: minilm

mlflow:
  experiment: minilm_sts

hydra:
  sweeper:
    params:
      quantization: none,dynamic_int8
