import pytest
import torch

from outrider import InputError
from outrider.models import hardware


def test_a_gpu_that_cannot_be_used_is_an_error_unless_the_cpu_was_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(hardware, "DEVICE_FILES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not hardware.choose_hardware("auto", "auto").cuda
    (tmp_path / "nvidia0").touch()
    with pytest.raises(InputError, match=r"built without CUDA.*--device cpu"):
        hardware.choose_hardware("auto", "auto")

    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    with pytest.raises(InputError, match="too old"):
        hardware.choose_hardware("auto", "auto")
    assert not hardware.choose_hardware("cpu", "auto").cuda
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not hardware.choose_hardware("auto", "auto").cuda
