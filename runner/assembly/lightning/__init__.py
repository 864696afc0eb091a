"""From a `LightningModule` and a `LightningDataModule` to the config and the parts of a run."""
