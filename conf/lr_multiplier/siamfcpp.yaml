# Scales learning rates by rules in the format of SiamFC++. [format 1]
_target_: runner.optim.siamfcpp.lr_multiplier
schedule:  # SiamFC++'s list of JSON strings, or the same as maps.
  - '{"name": "backbone", "regex": "basemodel", "ratio": 0.1}'
  - '{"name": "other", "regex": "^((?!basemodel).)*$", "ratio": 1}'
