# From nothing to a checked ONNX file for Fashion-MNIST, in the time that you give it:
#   vega-run examples/headline.yml --budget 15m
general:
  parallel_search: true
  quota: parameters <= 100000

pipeline: [search, train, export]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: AutoSearch, trials: 30, objective_keys: loss}    # in short trials, steadier than accuracy
  search_space:
    hyperparameters:    # a CPU takes as long for 24 channels as for 32
      - {key: network.widths.0, type: ORDINAL, range: [8, 16, 32]}
      - {key: network.widths.1, type: ORDINAL, range: [16, 32, 48, 64]}
      - {key: network.widths.2, type: ORDINAL, range: [32, 48, 64, 96]}
      - {key: network.depths.0, type: INT, range: [1, 2]}
      - {key: network.depths.1, type: INT, range: [1, 3]}
      - {key: network.depths.2, type: INT, range: [1, 3]}
      - {key: network.head, type: CATEGORY, range: [average, flatten]}
      - {key: trainer.optimizer.params.lr, type: FLOAT_EXP, range: [0.0001, 0.1]}
  dataset:
    type: FashionMnist
    common: {download: true}
    train: {batch_size: 48}
  model:    # every width and depth is searched; the network answers from each image and its mirror image
    model_desc: {type: ConvNet, widths: [1, 1, 1], depths: [1, 1, 1], pooling: before_norm, views: flipped}
  trainer:
    epochs: 3
    max_train_steps: 100    # not inherited through `ref`
    max_valid_steps: 4
    optimizer: {type: MuonAdamW, params: {weight_decay: 0.01}}    # more would ruin a long training at a high rate
    lr_scheduler: {type: OneCycleLR, params: {pct_start: 0.1, anneal_strategy: linear}}
    loss: {type: CrossEntropyLoss, params: {label_smoothing: 0.1}}
    use_amp: auto

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset, train: {batch_size: 128}}
  trainer: {ref: search.trainer, epochs: 100, refit: true}    # the budget runs through the schedule as fast as it must

export:
  pipe_step: {type: ExportPipeStep, max_items: 2000}
