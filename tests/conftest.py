import os
import shutil

import pytest

if not shutil.which("nvidia-smi"):  # Triton reads this when it is imported, which timm may do
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def own_work_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DATASELECT_WORK", str(tmp_path / "work"))


@pytest.fixture(scope="session")
def gpu():
    """A GPU, or else the CPU, where Triton's interpreter runs the same kernels."""
    import torch

    pytest.importorskip("triton")
    if not (os.environ.get("TRITON_INTERPRET") or torch.cuda.is_available()):
        pytest.skip("torch cannot use this machine's GPU")
    return torch.device("cpu" if os.environ.get("TRITON_INTERPRET") else "cuda:0")


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The folder of a tiny ViT with random weights: 32-pixel images, 16 patches of width 32."""
    import timm
    import torch

    folder = tmp_path_factory.mktemp("backbone")
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 1, "num_heads": 2}
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **shape)
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    timm.models.save_for_hf(model, folder, model_args=shape, safe_serialization=True)
    return str(folder)


@pytest.fixture(scope="session")
def job(tmp_path_factory, backbone):
    """Every stage, run once by the real command on a tiny pool."""
    from whole_job import WholeJob

    return WholeJob.run_in(tmp_path_factory.mktemp("job"), backbone)


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    from colours import write_clip

    return write_clip(tmp_path_factory.mktemp("clip"))
