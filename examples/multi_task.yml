# Two tasks on one backbone: handwritten digits and clothes, each with its own head, loss and optimiser.
pipeline: [both]

both:
  pipe_step: {type: MultiTaskPipeStep, tasks: [digits, clothes], multi_task_epochs: 4}
  digits:
    dataset: {type: Digits}
    model:
      model_desc: {type: ConvNet, stages: 2, head: flatten}
    trainer:
      epochs: 2    # passes in each round
      optimizer: {type: SGD, params: {lr: 0.02, momentum: 0.9}}
      lr_scheduler: OneCycleLR
  clothes:
    dataset: {type: FashionMnist, download: true, batch_size: 64}
    model: {ref: both.digits.model}
    trainer:
      max_train_steps: 100
      max_valid_steps: 4
      optimizer: {type: AdamW, params: {lr: 0.003}}
      lr_scheduler: OneCycleLR
      loss: {params: {label_smoothing: 0.1}}
