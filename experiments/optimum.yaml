# Optimum's export, level 99 and int8 presets, beside our own export and int8.
#   make optimum-env
#   make sweep EXPERIMENT=optimum ARGS='dataset.path=dev.tsv'
model: distilbert_sst2

mlflow:
  experiment: optimum

hydra:
  sweeper:
    params:
      exporter: torch,optimum
      optimization: none,all
      quantization: none,dynamic_int8,avx2,avx512_vnni
