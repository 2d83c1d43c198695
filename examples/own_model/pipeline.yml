# Search a random forest's settings, fit the best again with the validation images, and export it as ONNX.
general: {plugins: [forest.py]}
pipeline: [search, train, export]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {trials: 8, objective_keys: log_loss}
  search_space:
    hyperparameters:
      - {key: network.trees, type: INT_EXP, range: [10, 100]}
      - {key: network.depth, type: INT, range: [4, 14]}
  dataset: {type: Digits}
  model:
    model_desc: {type: Forest}
  trainer: {metric: [accuracy, log_loss]}

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, refit: true}

export:
  pipe_step: {type: ExportPipeStep}
