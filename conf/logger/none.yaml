# No tracker: train.log and metrics.jsonl are still written.
_target_: null
