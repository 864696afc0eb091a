"""Users' code that notes what it sees of Hydra, the working directory and logging."""

import json
import logging
import os
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.utils import get_original_cwd

from tests.support.parts import Net


def model(**arguments):
    hydra = HydraConfig.get()
    seen = {"dir": hydra.runtime.output_dir, "num": hydra.job.get("num"), "cwd": os.getcwd()}
    seen |= {"home": get_original_cwd(), "overrides": list(hydra.overrides.task)}
    if Path(seen["dir"]).is_dir():
        Path(seen["dir"], f"seen{os.environ.get('RANK', '')}.json").write_text(json.dumps(seen))
    for name in ("mine.deep", "other"):
        logging.getLogger(name).debug(f"detail of {name}")
    return Net(**arguments)


class Announce(Callback):
    def on_job_end(self, config, **_):
        print(f"ended in {HydraConfig.get().runtime.output_dir}")
