# Time all 24 RegNets on 32-pixel images, for a few batches each. Run make_data.py first. The weights take 3.2 GB.
pipeline: [sweep]

sweep:
  pipe_step:
    type: SweepPipeStep
    matrix:
      network.type: [
        regnet_x_200mf, regnet_x_400mf, regnet_x_600mf, regnet_x_800mf, regnet_x_1_6gf, regnet_x_3_2gf,
        regnet_x_4_0gf, regnet_x_6_4gf, regnet_x_8_0gf, regnet_x_12gf, regnet_x_16gf, regnet_x_32gf,
        regnet_y_200mf, regnet_y_400mf, regnet_y_600mf, regnet_y_800mf, regnet_y_1_6gf, regnet_y_3_2gf,
        regnet_y_4_0gf, regnet_y_6_4gf, regnet_y_8_0gf, regnet_y_12gf, regnet_y_16gf, regnet_y_32gf,
      ]
  dataset:
    type: ClassificationDataset
    data_path: ./data/digits
    train: {batch_size: 16}
    transforms: [{type: Resize, size: 32}]
  trainer:
    max_train_steps: 4
    max_valid_steps: 1
    save_checkpoint: false
    optimizer: {type: SGD, params: {lr: 0.01}}
