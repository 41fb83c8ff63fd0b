import runpy
import shutil
import sys

import pytest
import torch

from tandem.checkpoint.safetensors_index import read_header
from tests.support.models.loading import leaves, load_all, real
from tests.support.shared import REPOSITORY


def test_the_script_writes_a_loadable_checkpoint_and_overwrites_nothing(converted, tmp_path, monkeypatch):
    folder, _ = converted("fp8")
    shutil.copy(folder / "config.json", tmp_path)
    lines = [
        f"{tensor.name}\t{tensor.dtype}\t{','.join(map(str, tensor.shape))}\tpart-{index % 3}.safetensors"
        for index, tensor in enumerate(read_header(folder / "model.safetensors"))
    ]
    (tmp_path / "tensors.tsv").write_text("\n".join(lines))
    monkeypatch.setattr(sys, "argv", ["script", str(tmp_path), str(tmp_path / "model")])
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    main = runpy.run_path(str(REPOSITORY / "scripts" / "write_random_checkpoint.py"))["main"]
    main()
    [weights] = load_all(tmp_path / "model")[2]
    assert all(real(leaf).isfinite().all() for leaf in leaves(weights).values())
    assert real(weights.layers[0].mlp.down).square().sum(1).mean() == pytest.approx(1, rel=0.4)
    with pytest.raises(SystemExit, match="not empty"):
        main()
