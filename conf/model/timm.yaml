_target_: runner.models.zoo.timm_model
name: resnet18.a1_in1k
pretrained: true
crop_mode: weights  # what timm states for them; or center, squash, border
num_outputs: auto
