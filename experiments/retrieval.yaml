# Does int8 keep an embedder's search results? A reranker in model.source works too.
# Data: a BEIR folder (Thakur et al. 2021), or a table of query, passage and relevance.
#   make sweep EXPERIMENT=retrieval ARGS='dataset.path=scifact'
model: minilm

mlflow:
  experiment: retrieval

hydra:
  sweeper:
    params:
      quantization: none,dynamic_int8
