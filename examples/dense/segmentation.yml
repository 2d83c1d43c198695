# Search a small network that tells the class of each pixel, from scratch. Run make_data.py first.
pipeline: [search, train, export]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: RandomSearch, trials: 4}
  search_space: {type: SegmenterSpace, encoders: [mobilenetv3_small_100], strides: [4, 8], widths: [16, 32]}
  dataset: {type: SegmentationDataset, data_path: ./data, crop_size: 32, class_names: [ground, disk, square]}
  trainer:
    epochs: 2
    optimizer: {type: MuonAdamW, params: {lr: 0.02}}
    lr_scheduler: OneCycleLR

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, epochs: 4}

export:
  pipe_step: {type: ExportPipeStep, end_to_end: true}
