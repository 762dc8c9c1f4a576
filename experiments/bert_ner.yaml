# Does int8 keep a named-entity tagger's F1?
# Data: WikiGold (Balasuriya et al. 2009), or any file in CoNLL's format with PER, ORG, LOC, MISC.
#   make sweep EXPERIMENT=bert_ner ARGS='dataset.path=wikigold.conll.txt'
model: bert_ner

mlflow:
  experiment: bert_ner

hydra:
  sweeper:
    params:
      quantization: none,dynamic_int8
