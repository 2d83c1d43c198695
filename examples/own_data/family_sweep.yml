# Compare VGG, ResNet and Wide & Deep for a few batches, in two precisions. Run make_data.py first.
pipeline: [sweep]

sweep:
  pipe_step:
    type: SweepPipeStep
    matrix:
      network.type: [vgg11_bn, resnet18, WideDeep]
      trainer.use_amp: [false, auto]
    exclude:
      - {network.type: WideDeep, trainer.use_amp: auto}
    include:
      - {network.type: resnet18, network.num_classes: 1000}
    settings:
      - when: {network.type: vgg11_bn}
        set: {network.pooled_side: 1, network.hidden: 512}    # the usual head for small images
      - when: {network.type: WideDeep}
        set:
          dataset: {type: Criteo, data_path: ./data/clicks.txt, buckets: 1000}
          dataset.batch_size: 256
          trainer: {epochs: 2, max_train_steps: 1000}
  dataset:
    type: ClassificationDataset
    data_path: ./data/digits
    transforms: [{type: Resize, size: 32}, {type: Normalize, mean: 0.7, std: 0.38}]
  trainer: {epochs: 1, max_train_steps: 40, lr_scheduler: OneCycleLR}
