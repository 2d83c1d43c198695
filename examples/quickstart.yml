# Search for a small network on handwritten digits, then train the winner. Needs no download.
pipeline: [search, train]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: AutoSearch, trials: 16, objective_keys: {loss: min}}
  search_space:
    hyperparameters:
      - {key: network.widths, type: ORDINAL, range: [16, 24, 32]}
      - {key: network.depths, type: INT, range: [1, 2]}
      - {key: network.block, type: CATEGORY, range: [plain, residual, separable]}
      - {key: trainer.optimizer.params.lr, type: FLOAT_EXP, range: [0.002, 0.03]}
  dataset: {type: Digits}
  model:
    model_desc: {type: ConvNet, stages: 2}
  trainer:
    epochs: 4
    optimizer: {type: AdamW}
    lr_scheduler: {type: OneCycleLR}

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, epochs: 20, refit: true}
