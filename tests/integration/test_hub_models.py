"""Models that huggingface_hub wrote load here, and ours load there."""

from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from support.harness import W0

import farside as far
from farside import errors

CACHE = Path(__file__).parents[2] / ".models"


def assert_same_bits(loaded, expected):
    assert loaded.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (loaded[name].dtype, tensor.dtype) == (far.bfloat16, torch.bfloat16)
        assert np.array_equal(loaded[name].numpy().view(np.int16), tensor.view(torch.int16).numpy()), name


@pytest.mark.model
def test_a_real_model_loads_as_safetensors_reads_it():
    files = sorted(CACHE.glob("models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/*/model.safetensors"))
    if not files:
        pytest.skip("`make .models/.fetched` has not downloaded HuggingFaceTB/SmolLM2-135M-Instruct")
    snapshot, expected = files[0].parent, safetensors.torch.load_file(files[0])
    assert sum(tensor.numel() for tensor in expected.values()) > 130e6
    with far.LocalCluster(3, data_dir=CACHE) as cluster, far.connect(cluster):
        for device in (W0, far.Mesh()):
            loaded = far.load(snapshot.relative_to(CACHE), device=device)
            assert_same_bits(loaded, expected)
        assert far.layout(loaded["model.embed_tokens.weight"]).sizes == (16384,) * 3
    with (
        far.LocalCluster(1, data_dir=snapshot) as cluster,
        far.connect(cluster, device=W0),
        pytest.raises(errors.PermissionDeniedError, match="serve the cache's root"),
    ):
        far.load(".")


def test_a_model_goes_from_the_hubs_library_through_a_worker_and_back(tmp_path):
    weights = {f"layers.{number}.weight": torch.arange(number, number + 256).bfloat16() for number in range(3)}
    huggingface_hub.save_torch_state_dict(weights, tmp_path, max_shard_size=600)
    assert len(list(tmp_path.glob("model-*.safetensors"))) == 3
    with far.LocalCluster(1, data_dir=tmp_path) as cluster, far.connect(cluster, device=W0):
        loaded = far.load(".")
        far.save("ours/model.safetensors", {**loaded, "rng": np.random.default_rng()})
        assert_same_bits(loaded, weights)
        assert_same_bits(loaded, huggingface_hub.load_state_dict_from_file(tmp_path / "ours/model.safetensors"))
