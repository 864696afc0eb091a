"""Training a `LightningModule` as it is: a task, an evaluator, a callback and a rate policy that call its methods.

Nothing here imports Lightning. The user's module has done so, under either of its two package names.
"""
