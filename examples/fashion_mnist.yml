# Search for a small network on Fashion-MNIST, then train the winner.
# The data comes from Debian's dataset-fashion-mnist if that is installed, and is downloaded (30 MB) otherwise.
general:
  seed: 0
  parallel_search: true

pipeline: [search, train]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: RandomSearch, trials: 8}
  search_space:
    hyperparameters:
      - {key: network.widths, type: ORDINAL, range: [[12, 24, 64], [16, 32, 48], [16, 32, 64]]}
      - {key: network.depths, type: CATEGORY, range: [[1, 1, 2], [1, 2, 1], [1, 2, 2]]}
      - {key: network.head, type: CATEGORY, range: [average, flatten]}
      - {key: trainer.optimizer.params.lr, type: FLOAT_EXP, range: [0.002, 0.02]}
  dataset:
    type: FashionMnist
    common: {download: true}
    train: {batch_size: 96}
  model:
    model_desc: {type: ConvNet}
  trainer:
    epochs: 1
    max_train_steps: 250    # not inherited through `ref`
    optimizer: {type: AdamW, params: {weight_decay: 0.05}}
    lr_scheduler: {type: OneCycleLR}
    loss: {type: CrossEntropyLoss, params: {label_smoothing: 0.1}}
    use_amp: auto

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, epochs: 10}
