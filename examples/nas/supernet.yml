# Train all networks of a space on shared weights, evolve 40 within the quota, and go on training the best.
general:
  seed: 0
  quota: macs < 300000

pipeline: [search, train]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: SupernetSearch, trials: 40}
  search_space:
    type: InvertedResidualSpace
    widths: [[8, 16], [16, 24, 32]]
    depths: [1, 2]
  model:
    model_desc: {stem_width: 8, head_width: 64}
  dataset:
    type: Digits
  trainer:
    epochs: 15
    optimizer: {type: AdamW, params: {lr: 0.01}}
    lr_scheduler: {type: OneCycleLR}

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, epochs: 10}
