# A space too large for a grid: Optuna tries 24 of these 192 combinations, and looks for the
# fastest that meets the goal. It needs: pip install 'infersweep[optuna]'
defaults:
  - override /hydra/sweeper: optuna

model: distilbert_sst2
baseline: onnxruntime

dataset:
  path: ${shipped:data/sentiment.tsv}

mlflow:
  experiment: optuna

hydra:
  sweeper:
    n_trials: 24
    n_jobs: 4               # trials that are built together and timed in the same rounds
    sampler:
      seed: 0
    params:
      optimization: none,exact,O1,O2,O3,all
      quantization: dynamic_int8,avx2
      quantization.per_channel: true,false
      quantization.reduce_range: true,false
      quantization.fused: true,false
      quantization.operators: "[MatMul],[MatMul,Attention,Gather]"
