# Every part of this pipeline comes from a plug-in beside it.
general:
  plugins:
    - hill_climb.py       # search algorithm
    - shapes.py           # data set
    - speckle.py          # transform
    - two_layers.py       # network
    - focal_loss.py       # loss
    - sign_descent.py     # optimiser
    - worst_recall.py     # metric
    - patience.py         # callback
    - frozen_trainer.py   # trainer class
    - model_card.py       # pipe step

pipeline: [search, tune_head, card]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: HillClimb, steps: 4, objective_keys: worst_recall}
  search_space:
    hyperparameters:
      - {key: network.channels, type: ORDINAL, range: [8, 12, 16]}
      - {key: trainer.optimizer.params.lr, type: FLOAT_EXP, range: [0.003, 0.02]}
  dataset:
    type: Shapes
    common: {size: 12, batch_size: 16}
    train:
      transforms: [{type: RandomHorizontalFlip}, {type: ToTensor}, {type: Speckle, amount: 0.05}]
  model:
    model_desc: {type: TwoLayers}
  trainer:
    epochs: 4
    optimizer: {type: SignDescent}
    loss: {type: FocalLoss, params: {gamma: 1}}
    metric: [{type: WorstRecall}, {type: accuracy}]
    callbacks: Patience
    patience: 2

tune_head:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer:
    type: FrozenTrainer
    trainable: head
    epochs: 2
    optimizer: {type: SignDescent}

card:
  pipe_step: {type: ModelCard, title: Bars and boxes}
