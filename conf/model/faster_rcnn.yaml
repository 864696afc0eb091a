# torchvision's Faster R-CNN on a ResNet. Any other argument of FasterRCNN can be added with a +. [format 1]
_target_: runner.models.faster_rcnn.faster_rcnn
num_classes: auto  # The number of classes, without the background. auto takes it from the training data. [a whole number, or auto]
name: resnet50  # The backbone: a ResNet's name, which may carry timm's tag for its weights, as in resnet18.a1_in1k.
pretrained: true  # Starts from pretrained weights. false takes only the architecture.
stages: 4  # How many of the ResNet's four stages are used.
fpn: true  # Adds a feature pyramid over those stages.
anchor_sizes: [32, 64, 128, 256, 512]  # The sides of the anchor boxes, in pixels.
aspect_ratios: [0.5, 1.0, 2.0]  # The anchor boxes' ratios of height to width.
freeze_norm: false  # Freezes the backbone's batch norm, which suits batches of a few images on each device. [format 3]
min_size: 800  # Images are resized so that their shorter side has this many pixels.
max_size: 1333  # The most pixels that their longer side may then have.
