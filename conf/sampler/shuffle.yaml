_target_: null  # every sample once in each epoch; loader.shuffle=false keeps their order
