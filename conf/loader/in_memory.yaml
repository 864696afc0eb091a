_target_: runner.loader.in_memory.InMemory
