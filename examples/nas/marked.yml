# Search the choices that marked.py marks. Any algorithm will do; SupernetSearch shares their weights.
general:
  seed: 0
  plugins: [marked.py]

pipeline: [search, train]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: SupernetSearch, trials: 30}
  search_space: {type: MarkedChoices}
  model:
    model_desc: {type: Marked}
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
