# Tune plain functions. No data set, no model, and torch is never imported.
general: {plugins: [objective.py], seed: 0}

pipeline: [position, rate]

position:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: AutoSearch, trials: 20, objective_keys: {loss: min}}
  search_space:
    hyperparameters:
      - {key: x, type: FLOAT, range: [-5, 5]}
  trainer: {type: bowl}

rate:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: GridSearch, objective_keys: {loss: min}}
  search_space:
    hyperparameters:
      - {key: lr, type: FLOAT_EXP, range: [1e-3, 1], slice: 4}
  trainer: {type: descend, epochs: 5, noise: 0.05}
