# Search a small network that draws a box around each object, from scratch. Run make_data.py first.
pipeline: [search, train, export]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: RandomSearch, trials: 4}
  search_space: {type: DetectorSpace, encoders: [mobilenetv3_small_100], strides: [8], widths: [16, 32]}
  dataset: {type: DetectionDataset, data_path: ./data, image_size: 64}
  trainer:
    epochs: 2
    optimizer: {type: MuonAdamW, params: {lr: 0.02}}
    lr_scheduler: OneCycleLR

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, epochs: 24}

export:
  pipe_step: {type: ExportPipeStep, end_to_end: true}
