# Logs to MLflow. [format 1]
_target_: runner.stats.trackers.MLflow
run: auto  # The run that is logged. runner fills it in. [auto]
experiment: runner  # The name of the MLflow experiment.
tracking_uri: null  # Where MLflow keeps its runs. null: MLFLOW_TRACKING_URI, or else sqlite:///mlflow.db. [text, or null]
