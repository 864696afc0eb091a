train: {_target_: mine.Points, split: train}
val: {_target_: mine.Points, split: val}
