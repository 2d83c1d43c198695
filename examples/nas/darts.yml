# Learn a cell's operations by gradient descent in a small network, then train a larger one of those cells.
general: {seed: 0}

pipeline: [search, train]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm:
    type: DifferentialAlgorithm
    second_order: false
    scale_up: {init_channels: 12, cells: {modules: 5}, drop_path_prob: 0.1}
  search_space:
    type: DartsSpace
    steps: 2
    operations: [skip_connect, max_pool_3x3, sep_conv_3x3, dil_conv_3x3]
  model:
    model_desc: {init_channels: 8, cells: {modules: [normal, reduce]}}
  dataset:
    type: Digits
    common: {train_portion: 0.5}    # the other half teaches the weighting
  trainer:
    epochs: 6
    optimizer: {type: AdamW, params: {lr: 0.01}}
    lr_scheduler: {type: OneCycleLR}

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {type: Digits}
  trainer: {ref: search.trainer, epochs: 12, callbacks: DartsFullTrainerCallback}
