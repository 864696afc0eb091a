_target_: runner.stats.trackers.MLflow
run: auto
experiment: runner
tracking_uri: null  # null: MLFLOW_TRACKING_URI, else sqlite:///mlflow.db
