# Fine-tune an ImageNet ResNet-18 on a folder of images: first a new head alone, then the last stages too.
# Run make_data.py first. The weights (47 MB) come from Hugging Face.
pipeline: [head, deeper]

head:
  pipe_step: {type: FullyTrainPipeStep}
  dataset:
    type: ClassificationDataset
    data_path: ./data/digits
    transforms:
      - {type: Resize, size: [64, 64]}
      - {type: Normalize, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  model:
    model_desc: {type: resnet18}
    pretrained: timm/resnet18.a1_in1k
    freeze: true
  trainer:
    epochs: 2
    optimizer: {type: AdamW, params: {lr: 0.01}}
    lr_scheduler: OneCycleLR

deeper:
  pipe_step: {type: FullyTrainPipeStep}
  dataset: {ref: head.dataset}
  model: {freeze: [conv1, bn1, layer1, layer2]}
  trainer: {ref: head.trainer, optimizer: {params: {lr: 0.001}}}
