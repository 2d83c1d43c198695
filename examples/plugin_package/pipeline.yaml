# After `pip install examples/plugin_package`, its parts need no `general.plugins`.
pipeline: [search]
search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: Annealing, trials: 8}
  search_space:
    hyperparameters:
      - {key: network.width, type: INT_EXP, range: [8, 64]}
      - {key: trainer.optimizer.params.lr, type: FLOAT_EXP, range: [0.001, 0.1]}
  dataset: {type: Digits}
  model: {model_desc: {type: GatedMLP}}
  trainer: {epochs: 3}
