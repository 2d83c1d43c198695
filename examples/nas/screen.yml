# Score 200 untrained networks, train the best 12 with early stopping, then train the winner fully.
general:
  seed: 0
  quota: parameters < 30000

pipeline: [search, train]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm:
    type: AutoSearch
    trials: 12
    screen: {candidates: 200}
  search_space:
    type: InvertedResidualSpace
    widths: [[8, 16], [16, 24, 32]]
    depths: [1, 2]
  model:
    model_desc: {stem_width: 8, head_width: 64}    # what is not searched
  dataset:
    type: Digits
  trainer:
    epochs: 6
    optimizer: {type: AdamW, params: {lr: 0.01}}
    lr_scheduler: {type: OneCycleLR}

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, epochs: 20}
