_target_: runner.optim.siamfcpp.freezer
clock: auto
schedule:
  - '{"name": "isConv", "regex": "basemodel.*\\.conv\\.", "epoch": 0, "freezed": true}'
  - '{"name": "isConvStage4", "regex": "basemodel\\.Mixed_6.*\\.conv\\.", "epoch": 10, "freezed": false}'
  - '{"name": "isConvStage3", "regex": "basemodel\\.Mixed_5.*\\.conv\\.", "epoch": 10, "freezed": false}'
freeze_norm_stats: true
