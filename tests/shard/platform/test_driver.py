import ctypes
from types import SimpleNamespace

import pytest
import torch

from phalanx.internal.errors import FatalError
from phalanx_shard.platform import diagnosis
from phalanx_shard.platform.driver import check_driver


@pytest.fixture
def pretend(monkeypatch):
    def set_versions(build, driver):
        def open_library(name):
            if driver is None:
                raise OSError(name)
            return SimpleNamespace(cuDriverGetVersion=lambda pointer: setattr(pointer._obj, "value", driver))

        monkeypatch.setattr(ctypes, "CDLL", open_library)
        monkeypatch.setattr(torch.version, "cuda", build)

    return set_versions


@pytest.mark.parametrize(
    ("build", "driver"), [("13.0", 13000), ("12.6", 12020), ("12.6", 13010), (None, 11040), ("13.0", None)]
)
def test_the_doctor_finds_no_fault_with_a_driver_that_suits_or_is_not_needed(pretend, build, driver):
    pretend(build, driver)
    assert "CUDA" not in [finding.topic for finding in diagnosis.examine_machine(gpus_of_driver=0)]


def test_no_build_is_suggested_for_a_driver_that_has_none(pretend):
    pretend("12.6", 11040)
    with pytest.raises(FatalError, match=r"only CUDA 11\.4\. Update the driver to one for CUDA 12$"):
        check_driver()


def test_the_doctor_names_the_torch_for_an_old_driver_and_leaves_the_gpus_alone(pretend, monkeypatch):
    pretend("13.0", 12040)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # NVML answers whatever the driver's age
    *_, last = diagnosis.examine_machine(gpus_of_driver=1)
    assert last.is_problem and "supports only CUDA 12.4" in last.text
    assert f"pip install torch=={torch.__version__.partition('+')[0]}+cu126" in last.text
