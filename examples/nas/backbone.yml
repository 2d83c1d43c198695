# Search where a ResNet widens and shrinks the image, for accuracy and size together.
general: {seed: 0}

pipeline: [search, train]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm:
    type: BackboneNas
    objective_keys: [accuracy, macs]
    range: {max_sample: 10, min_sample: 4}
    hand_on: 2
  search_space:
    hyperparameters:
      - {key: network.backbone.depth, type: CATEGORY, range: [18, 34]}
      - {key: network.backbone.base_channel, type: CATEGORY, range: [4, 8]}
      - {key: network.backbone.doublechannel, type: CATEGORY, range: [1, 2]}    # how many times
      - {key: network.backbone.downsample, type: CATEGORY, range: [2, 3]}
  model:
    model_desc: {modules: [backbone], backbone: {type: ResNet}}
  dataset:
    type: Digits
  trainer:
    epochs: 2
    optimizer: {type: AdamW, params: {lr: 0.01}}
    lr_scheduler: {type: OneCycleLR}

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, epochs: 12}
