_target_: runner.models.faster_rcnn.faster_rcnn
num_classes: auto
name: resnet50
pretrained: true
stages: 4  # of the ResNet's four
fpn: true
anchor_sizes: [32, 64, 128, 256, 512]
aspect_ratios: [0.5, 1.0, 2.0]
freeze_norm: false  # true fixes the backbone's batch norm, as suits a few images on each device
# These, and any other argument of torchvision's FasterRCNN, are passed on.
min_size: 800
max_size: 1333
