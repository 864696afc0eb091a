_target_: runner.stats.trackers.WandB
run: auto
project: runner
entity: null
mode: null  # online, offline; null: WANDB_MODE, else online
