# Logs to no tracker. train.log and metrics.jsonl are still written. [format 1]
_target_: null
