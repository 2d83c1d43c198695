# Search for a network on a table, with scores that are means over five folds. Run make_data.py first.
general: {parallel_search: true}
pipeline: [search, train]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {trials: 16, objective_keys: log_loss}
  search_space:
    hyperparameters:
      - {key: network.widths, type: INT_EXP, range: [8, 128]}
      - {key: network.depth, type: INT, range: [0, 2]}
      - {key: trainer.optimizer.params.lr, type: FLOAT_EXP, range: [0.001, 0.05]}
  dataset: {type: Table, data_path: ./data/cancer.csv, target: diagnosis, folds: 5}
  model:
    model_desc: {type: MLP}
  trainer: {epochs: 15, optimizer: AdamW, lr_scheduler: OneCycleLR, metric: [log_loss, auc, f1, accuracy]}

train:
  pipe_step: {type: FullyTrainPipeStep, load_weights: false}
  dataset: {ref: search.dataset, folds: 1}
  trainer: {ref: search.trainer, refit: true}
