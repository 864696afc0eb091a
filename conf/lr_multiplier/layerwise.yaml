_target_: runner.optim.layerwise.Layerwise
decay: 0.75  # each layer's rate over that of the one above it
regex: auto  # or what the names of one layer share, such as '^blocks\.\d+'
rules: {}  # <name>: {regex, ratio}; these win over the layer's ratio
