# Evolve cells between the epochs of their supernet, and train three from the front of accuracy and size.
general: {seed: 0}

pipeline: [search, train]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm:
    type: CARSAlgorithm
    objective_keys: [accuracy, parameters]
    policy: {num_individual: 6, warmup: 6, ga_interval: 2, pareto_model_num: 3}
  search_space: {type: NasBench201Space}
  model:
    model_desc: {width: 8, cells: 1, stages: 2}
  dataset:
    type: Digits
  trainer:
    epochs: 12
    optimizer: {type: AdamW, params: {lr: 0.01}}
    lr_scheduler: {type: OneCycleLR}

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, epochs: 10}
