# Takes every sample once in each epoch. loader.shuffle=false keeps their order. [format 2]
_target_: null
