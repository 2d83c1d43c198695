# Train a network, cut it to half its MACs, round it to four bits a weight, and fine-tune after each.
general: {seed: 0}

pipeline: [train, prune, tune, quantise, finish]

train:
  pipe_step: {type: FullyTrainPipeStep}
  model:
    model_desc: {type: ResNet, depth: 18, stages: 2, base_channel: 16}
  dataset:
    type: Digits
  trainer:
    epochs: 10
    optimizer: {type: AdamW, params: {lr: 0.01}}
    lr_scheduler: {type: OneCycleLR}

prune:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: PruneEA, macs_ratio: 0.5, trials: 24}
  dataset: {ref: train.dataset}
  trainer: {with_train: false}    # each trial is scored with the weights that it inherits

tune:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: train.dataset}
  trainer:
    ref: train.trainer
    epochs: 5
    distill: {teacher: "{local_base_path}/output/train"}

quantise:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: QuantEA, mean_bits: 4, trials: 12, objective_keys: loss}
  dataset: {ref: train.dataset}
  trainer: {with_train: false}

finish:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: train.dataset}
  trainer: {ref: tune.trainer, epochs: 3, optimizer: {params: {lr: 0.002}}}
