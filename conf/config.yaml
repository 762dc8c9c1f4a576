# Every manifest key with its default. The types are in infersweep/manifest.py.
defaults:
  - _self_
  - model: null             # a preset; without one, give model.source
  - backend: onnxruntime    # any installed plugin; its options are keys under `backend`
  - optimization: none      # offline graph rewrites
  - quantization: none      # a recipe, which the keys under `quantization` override
  - experiment: null        # a name from experiments/, or the path of your own manifest
  - override hydra/launcher: infersweep
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

model:
  source: null              # a Hub id, a checkpoint or adapter folder, an .onnx or .pt2 file, or hf://OWNER/NAME/FILE.onnx
  name: null                # the model's name in results; default: from the source
  task: null                # default: from the checkpoint's architecture
  revision: null            # a Hub branch, tag or commit
  trust: false              # true lets the checkpoint run its own code and load pickled weights
  labels: null              # the classes in the model's order: a list, or a file with one per line
  tokenizer: null           # a Hub id or a folder; default: the model's own
  image:                    # how an image becomes pixels; default: the model's own processor
    size: null              # 224 or [height, width], where the model leaves it open
    channels: null          # 1 or 3, where the model leaves it open
    crop: null              # keep this share of the shorter side, such as 0.875; default: stretch
    pad: false              # fit the whole image, and fill the rest
    fill: 0                 # the grey that `pad` fills with, from 0 to 255; YOLO models use 114
    centered: true          # false makes `pad` put the image at the top left, as YOLOX expects
    interpolation: bilinear # nearest, bilinear, bicubic or lanczos
    bgr: false              # BGR channel order, as in OpenCV
    mean: null              # subtracted from pixels that run from 0 to 1; one value, or one per channel
    std: null               # divides the pixels after `mean` is subtracted
  prompts:                  # prefixes for retrieval; default: the model's own
    query: null             # put before each query, such as 'query: '
    document: null          # put before each document, such as 'passage: '
  inputs: null              # an .npz of example inputs for a model with no task; checked and timed, not scored

backend:
  python: null              # another interpreter to run the model in; default: the backend's own

quantization:               # null keeps the recipe's own choice; no effect under `none`
  per_channel: null         # one scale for each output channel, not one for the tensor
  reduce_range: null        # 7-bit weights, which cannot saturate on a CPU without VNNI
  operators: null           # the operator types to quantize, such as [MatMul]
  method: null              # how static_int8 finds ranges: minmax, entropy or percentile
  fused: null               # fuse attention and norms first, as optimization=O2 does
  keep_float: null          # the names of layers to leave unquantized
  budget: null              # seconds after which `auto` starts no new candidate; default 180

tuning:                     # for backends that search, such as tvm; the others run once
  trials: 0                 # measured candidates, for the whole model
  tuner: xgb                # xgb (a learnt cost model), random or grid
  early_stopping: null      # stop tuning a kernel after this many trials without a gain
  number: 3                 # calls in one measurement
  repeat: 5                 # measurements of a candidate
  min_repeat_ms: 4          # a measurement takes more calls until it lasts this long
  timeout: 10               # seconds to build and measure a candidate
  flush_cache: false        # empty the CPU's caches before each measurement; use with number: 1
  records: null             # a tuning.jsonl to apply and continue from; it is never changed
  seed: 0                   # the search's random seed

exporter: torch             # how a checkpoint becomes ONNX: torch, or optimum after `make optimum-env`
precision: null             # fp32 (the default), fp16 or bf16; inputs and outputs stay fp32
device: cpu                 # cpu, cuda, or a backend's own, such as ascend
input_shape: null           # 1x128, data:1x3x224x224 or 'a:1,3;b:1,8'; default: from the data, else the task's
dynamic_dims: null          # the shapes (gears) that one artifact serves: [1,2,3] or [[1,64],[1,128]]

dataset:
  path: null                # examples to score: a file, a folder or a Hub data set
  limit: null               # score only the first rows
  seed: null                # with a seed, `limit` takes a random sample instead
  subset: null              # of a Hub data set
  split: null               # of a Hub data set; default: validation, else test, else its first
  input_columns: null       # the text column (two for pairs) or image column; default: by name
  label_column: null        # default: by name; `none` scores by agreement with the baseline
  labels: null              # the model's label for each of the data's, such as {0: POSITIVE}

calibration:                # examples for static_int8, auto and TVM's dynamic_int8; labels are never read
  path: null                # examples that are also scored are left out
  limit: 500                # the most examples to use
  seed: 0                   # null takes the first rows
  subset: null              # of a Hub data set
  split: null               # of a Hub data set; default: train
  input_columns: null       # default: as for the dataset

baseline: null              # the backend whose plain run is 1.0x and 100%; default: the reference
reference:                  # the backend whose outputs define "right", by kind of source
  checkpoint: pytorch       # for a Hub id, a checkpoint or adapter folder, or a .pt2
  onnx: onnxruntime         # for an .onnx file

goal:
  min_retention: 0.99       # the share to keep of the baseline's main metric, and of a classifier's macro F1
  max_latency_ms: null      # the limit on median latency
  max_size_mb: null         # the limit on the size of the files that the runtime loads

measure:
  seconds: 3                # timed seconds per job; longer if that gives under 30 calls
  iterations: null          # time exactly this many calls instead
  rounds: 5                 # timing rounds, each in a fresh process, with the jobs shuffled
  warmup: null              # untimed calls before each round; default: until timings settle
  threads: null             # default: the physical cores that this process may use
  scope: model              # pipeline: from raw input to answer; training_step: a step of fine-tuning

contenders: false           # true sweeps the promising variants of every installed backend
profile: false              # time each operator too, in a run of its own
timeout: 1800               # seconds a job may take, outside tuning
output_dir: null            # default: a new dated folder under outputs/
cache_dir: null             # default: $XDG_CACHE_HOME/infersweep, else ~/.cache/infersweep

report:
  examples: false           # true shows the text of changed examples on the page, which MLflow gets too

mlflow:
  tracking_uri: null        # default: $MLFLOW_TRACKING_URI, else mlflow.db in the working folder
  experiment: infersweep    # the MLflow experiment, created if it is new
  log_model: false          # log each recommended job as a model that mlflow.pyfunc loads

hydra:
  mode: MULTIRUN
