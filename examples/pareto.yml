# Trade accuracy against cost over a grid, then score and time every model on the Pareto front.
general: {parallel_search: true}

pipeline: [search, benchmark]

search:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: GridSearch, objective_keys: [accuracy, macs]}
  search_space:
    hyperparameters:
      - {key: network.widths, type: ORDINAL, range: [4, 16]}
      - {key: network.block, type: CATEGORY, range: [plain, separable, inverted]}
      - {key: network.expansion, type: ORDINAL, range: [2, 4]}
    condition:
      - {child: network.expansion, parent: network.block, type: EQUAL, range: [inverted]}
    forbidden:
      - {network.widths: 16, network.expansion: 4}
  dataset: {type: Digits}
  model:
    model_desc: {type: ConvNet, stages: 2}
  trainer:
    epochs: 3
    optimizer: {type: Adam, params: {lr: 0.02}}
    lr_scheduler: {type: OneCycleLR}

benchmark:
  pipe_step: {type: BenchmarkPipeStep}
  dataset: {ref: search.dataset}
  evaluator:
    host_evaluator: {metric: {type: SklearnMetrics, params: {name: f1_score, average: macro}}}
