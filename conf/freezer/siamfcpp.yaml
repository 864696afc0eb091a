# Freezes by a schedule in the format of SiamFC++. [format 1]
_target_: runner.optim.siamfcpp.freezer
clock: auto  # The length of the run. runner fills it in. [auto]
schedule:  # SiamFC++'s list of JSON strings, or the same as maps.
  - '{"name": "isConv", "regex": "basemodel.*\\.conv\\.", "epoch": 0, "freezed": true}'
  - '{"name": "isConvStage4", "regex": "basemodel\\.Mixed_6.*\\.conv\\.", "epoch": 10, "freezed": false}'
  - '{"name": "isConvStage3", "regex": "basemodel\\.Mixed_5.*\\.conv\\.", "epoch": 10, "freezed": false}'
freeze_norm_stats: true  # A frozen norm layer also keeps its running statistics.
