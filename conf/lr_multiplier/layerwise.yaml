# Layer-wise decay: each layer trains at a lower rate than the one above it. [format 2]
_target_: runner.optim.layerwise.Layerwise
decay: 0.75  # Each layer's learning rate is this times that of the layer above it.
regex: auto  # A regex of what the parameter names of one layer share, such as '^blocks\.\d+'. auto finds the layers. [text]
rules: {}  # Exceptions, which win over a layer's ratio: <name>: {regex: ..., ratio: ...}.
