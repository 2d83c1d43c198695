# Predict counts with a problem of your own. Run make_data.py first, in this folder.
general: {plugins: [counting.py]}
pipeline: [search, train, export]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {trials: 6}
  search_space:
    hyperparameters:
      - {key: network.widths, type: INT_EXP, range: [8, 64]}
      - {key: trainer.optimizer.params.lr, type: FLOAT_EXP, range: [0.003, 0.03]}
  dataset:
    type: Table
    data_path: ./rentals.csv
    target: rentals
    problem: {type: Counting, coverage: 0.9}   # which brings its own loss and metric
  model:
    model_desc: {type: MLP}
  trainer: {epochs: 8, optimizer: AdamW, lr_scheduler: OneCycleLR}

train:
  pipe_step: {type: FullyTrainPipeStep, load_weights: false}
  dataset: {ref: search.dataset}
  trainer: {ref: search.trainer, epochs: 20}

export:
  pipe_step: {type: ExportPipeStep}
