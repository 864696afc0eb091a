# An image classifier from torchvision. [format 1]
_target_: runner.models.zoo.torchvision_model
name: resnet18  # The model's name in torchvision.
pretrained: true  # Starts from pretrained weights. false takes only the architecture.
num_outputs: auto  # The size of the output, such as the number of classes. auto takes it from the training data. [a whole number, or auto]
