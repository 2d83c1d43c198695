# The same kind of file on MindSpore: search on the digits, train the winner, and export it to MindIR.
# Needs `pip install 'vega-nas[mindspore]'`. The network is tiny, since MindSpore's CPU convolutions are slow.
general: {backend: mindspore}
pipeline: [search, train]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: RandomSearch, trials: 3, objective_keys: {loss: min}}
  search_space:
    hyperparameters:
      - {key: network.widths, type: ORDINAL, range: [6, 8]}
      - {key: trainer.optimizer.params.lr, type: FLOAT_EXP, range: [0.01, 0.04]}
  dataset: {type: Digits}
  model:
    model_desc: {type: ConvNet, stages: 1, depths: 1, head: flatten}
  trainer:
    epochs: 2
    optimizer: {type: AdamW}
    lr_scheduler: {type: OneCycleLR}

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, epochs: 10, export: [mindir, ckpt]}
