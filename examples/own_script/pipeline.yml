# Tune a script through its own arguments. Weak trials are stopped early.
pipeline: [tune]
tune:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: AutoSearch, trials: 6}
  search_space:
    hyperparameters:
      - {key: trainer.params.alpha, type: FLOAT_EXP, range: [0.00001, 0.1]}
  trainer:
    type: ScriptRunner
    script: ./train.py
    params: {loss: log_loss}
    epochs: 9
