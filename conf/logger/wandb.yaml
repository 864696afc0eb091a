# Logs to Weights & Biases. [format 1]
_target_: runner.stats.trackers.WandB
run: auto  # The run that is logged. runner fills it in. [auto]
project: runner  # The name of the W&B project.
entity: null  # The W&B user or team. null: your default one. [text, or null]
mode: null  # offline needs no account. null: WANDB_MODE, or else online. [online or offline, or null]
