# Compare one and two ranks and a sharded mesh on Fashion-MNIST, with each rank's scaling efficiency in the table.
# With more devices, list 4 and 8 too. `launcher: horovod` trains the unsharded cells through Horovod instead.
pipeline: [scaling]

scaling:
  pipe_step:
    type: SweepPipeStep
    matrix:
      trainer.distributed.world_size: [1, 2]
    include:
      - {trainer.distributed.world_size: 2, trainer.distributed.mesh: "b1:1;b2:2"}
  dataset: {type: FashionMnist, download: true, batch_size: 64}    # for each rank
  model:
    model_desc: {type: ConvNet, depths: 1}
  trainer:
    epochs: 1
    max_train_steps: 150
    optimizer: {type: AdamW, params: {lr: 0.003}}
    lr_scheduler: OneCycleLR
    distributed: {launcher: torch, scale_lr: sqrt}
