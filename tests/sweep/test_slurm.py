import os
import shutil
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() or not shutil.which("slurmd"), reason="needs root and Debian's slurm-wlm")
def test_jobs_on_a_real_slurm_save_and_are_requeued_unless_cancelled():
    # A network namespace has only loopback. Outside one, srun would listen on every interface.
    checks = [sys.executable, "-c", "from tests.support.slurm import main; main()"]
    subprocess.run(["unshare", "--net", "--uts", *checks], check=True)
