# An image model from timm. [format 1]
_target_: runner.models.zoo.timm_model
name: resnet18.a1_in1k  # The model's name in timm, with an optional tag for its weights.
pretrained: true  # Starts from pretrained weights. false takes only the architecture.
crop_mode: weights  # How images are fitted to the input size. weights: as timm states for the weights. [weights, center, squash or border] [format 2]
num_outputs: auto  # The size of the output, such as the number of classes. auto takes it from the training data. [a whole number, or auto]
