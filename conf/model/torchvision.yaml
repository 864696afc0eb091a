_target_: runner.models.zoo.torchvision_model
name: resnet18
pretrained: true
num_outputs: auto
