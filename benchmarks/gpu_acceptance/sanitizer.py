"""The job that runs Python, with the arguments that it is given, under compute-sanitizer's check of memory accesses."""

import os
import shutil
import subprocess
import sys

from benchmarks.gpu_acceptance.results import SkippedError, check

_FOUND_ERRORS = 86
_PROBE = "import torch; assert torch.ones(8, device='cuda').sum().item() == 8"


def main() -> None:
    with check("No kernel reads or writes outside a tensor"):
        places = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
        if not (program := shutil.which("compute-sanitizer", path=os.pathsep.join(places))):
            raise SkippedError("compute-sanitizer is not installed")
        # Libraries probe the driver with calls that are meant to fail.
        command = [program, "--tool", "memcheck", "--target-processes", "all", "--report-api-errors", "no"]
        command += ["--print-limit", "20", "--error-exitcode", str(_FOUND_ERRORS), sys.executable]
        # Inside one of torch's cached segments, a stray access would be a valid one.
        environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        probe = subprocess.run([*command, "-c", _PROBE], env=environment, capture_output=True, text=True)
        if probe.returncode:
            raise SkippedError(f"compute-sanitizer does not work here: {(probe.stdout + probe.stderr)[:500]}")
        status = subprocess.run([*command, *sys.argv[1:]], env=environment).returncode
        assert status != _FOUND_ERRORS, "compute-sanitizer found errors, which the log has"
        assert status == 0, f"the tests ended with status {status}"


if __name__ == "__main__":
    main()
