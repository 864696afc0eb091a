"""rclone's S3 server on loopback, with made-up keys."""

import os
import re
import subprocess
import time
from itertools import count
from pathlib import Path

KEY, SECRET = "made-up-key", "made-up-secret"
_TAKEN = count(1)  # steps of this process. A resume would restore an attribute.


class Hold:
    """A callback that waits for its kill after so many steps of each process, so that steps are left for the next."""

    def __init__(self, steps):
        self.steps = steps

    def after_step(self, run):
        if next(_TAKEN) == self.steps:
            time.sleep(600)


class Server:
    """`bucket` is the folder that holds the objects of s3://bucket."""

    def __init__(self, folder, *flags):
        self.folder, self.flags, self.port = Path(folder).absolute(), flags, 0
        self.bucket = self.folder / "objects/bucket"
        self.bucket.mkdir(parents=True)
        self.start()

    def start(self):
        log = self.folder / "log"
        log.write_text("")
        command = ["rclone", "serve", "s3", self.bucket.parent, "--addr", f"127.0.0.1:{self.port}", "--log-file", log]
        command += ["--auth-key", f"{KEY},{SECRET}", "--config", "", "--cache-dir", self.folder / "cache", *self.flags]
        self.process = subprocess.Popen(command, env={"PATH": os.environ["PATH"]})
        while not (found := re.search(r"127\.0\.0\.1:(\d+)/", log.read_text())):
            assert self.process.poll() is None, log.read_text()
            time.sleep(0.02)
        self.port = int(found[1])

    def stop(self):
        self.process.kill()
        self.process.wait()

    @property
    def env(self):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
