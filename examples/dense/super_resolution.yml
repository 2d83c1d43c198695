# Search a small network that enlarges images to twice their size. Run make_data.py first.
pipeline: [search, train, export]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: RandomSearch, trials: 4}
  search_space: {type: UpscalerSpace, widths: [8, 16], depths: [1, 2]}
  dataset: {type: SuperResolutionDataset, data_path: ./data/images, scale: 2, crop_size: 12}
  trainer:
    epochs: 2
    optimizer: {type: MuonAdamW, params: {lr: 0.01}}
    lr_scheduler: OneCycleLR

train:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, epochs: 40}

export:
  pipe_step: {type: ExportPipeStep, end_to_end: true}
