# Tune a network of under 30,000 parameters on Fashion-MNIST. AutoSearch stops weak trials after 1 or 3 of 9 epochs.
general:
  parallel_search: true
  quota: parameters < 30000

pipeline: [tune]

tune:
  pipe_step: {type: SearchPipeStep}
  search_algorithm:
    type: AutoSearch
    trials: 20
    initial: [{trainer.optimizer.type: AdamW, trainer.optimizer.params.lr: 0.003}]
  search_space:
    hyperparameters:
      - {key: network.widths, type: INT, range: [4, 24]}
      - {key: network.depths, type: INT, range: [1, 2]}
      - {key: network.dropout, type: FLOAT, range: [0, 0.5]}
      - {key: trainer.optimizer.type, type: CATEGORY, range: [AdamW, SGD]}
      - {key: trainer.optimizer.params.lr, type: FLOAT_EXP, range: [1e-4, 0.3]}
      - {key: trainer.optimizer.params.weight_decay, type: FLOAT_EXP, range: [1e-6, 1e-2]}
  dataset:
    type: FashionMnist
    common: {download: true}
    train: {batch_size: 64}
  model:
    model_desc: {type: ConvNet, head: flatten}
  trainer:
    epochs: 9
    max_train_steps: 100    # short epochs, so that weak trials show early
    max_valid_steps: 8
    lr_scheduler: {type: CosineAnnealingLR, by_epoch: false}
