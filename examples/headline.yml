# From nothing to a checked ONNX file for Fashion-MNIST, in the time that you give it:
#   vega-run examples/headline.yml --budget 15m
general:
  parallel_search: true
  quota: parameters <= 100000

pipeline: [search, train, export]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: AutoSearch}
  search_space:
    hyperparameters:
      - {key: network.widths.0, type: INT_EXP, range: [8, 32]}
      - {key: network.widths.1, type: INT_EXP, range: [16, 64]}
      - {key: network.widths.2, type: INT_EXP, range: [32, 96]}
      - {key: network.depths.0, type: INT, range: [1, 2]}
      - {key: network.depths.1, type: INT, range: [1, 3]}
      - {key: network.depths.2, type: INT, range: [1, 3]}
      - {key: network.head, type: CATEGORY, range: [average, flatten]}
      - {key: trainer.optimizer.params.lr, type: FLOAT_EXP, range: [0.0001, 0.1]}
  dataset:
    type: FashionMnist
    common: {download: true}
    train: {batch_size: 96}
  model:
    model_desc: {type: ConvNet, widths: [1, 1, 1], depths: [1, 1, 1]}    # every entry is searched
  trainer:
    epochs: 3
    max_train_steps: 100    # not inherited through `ref`
    max_valid_steps: 8
    optimizer: {type: AdamW, params: {weight_decay: 0.05}}
    lr_scheduler: {type: OneCycleLR}
    loss: {type: CrossEntropyLoss, params: {label_smoothing: 0.1}}
    use_amp: auto

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, epochs: 60, refit: true}    # the budget runs through the schedule as fast as it must

export:
  pipe_step: {type: ExportPipeStep, max_items: 2000}
