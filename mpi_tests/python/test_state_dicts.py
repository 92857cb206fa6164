"""`rankdiff tensor` on files in which PyTorch saved several tensors."""

import numpy as np
import pytest
import torch

from damaged_runs import assert_mentions, run_rankdiff


@pytest.fixture(scope="module", name="files")
def fixture_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("state")
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(4)))
    loop = [torch.ones(2)]
    loop.append(loop)
    torch.save(model.state_dict(), directory / "state.pt")
    torch.save(
        {
            "step": 7,
            "rate": 0.1,
            "model": model.state_dict(),
            "moments": {0: [None, model[2].weight]},
            "loop": loop,
            "a.b": loop[0],
            "a": {"b": loop[0]},
        },
        directory / "checkpoint.pt",
    )
    torch.save({f"layers.{i}.weight": torch.full([2], i) for i in range(1000)}, directory / "long.pt")
    torch.save({"weight": torch.ones(2), "hook": print}, directory / "code.pt")
    np.save(directory / "weight.npy", model[2].weight.detach().numpy())
    np.save(directory / "last.npy", np.full(2, 999))
    return directory


@pytest.mark.parametrize(
    "arguments, exit_status, expected_values",
    [
        ("state.pt weight.npy", 2, ["state.pt", 8, "0.weight, 0.bias, 1.weight"]),
        ("state.pt weight.npy --key 2.weight", 0, []),
        ("state.pt weight.npy --key 1.weight", 1, []),
        ("state.pt checkpoint.pt --key 2.weight --key model.2.weight", 0, []),
        ("weight.npy checkpoint.pt --key moments.0.1", 0, []),
        ("long.pt last.npy --key layers.999.weight", 0, []),
        ("checkpoint.pt state.pt --key model.3.bais", 2, ["'model.3.bais'", "'model.3.bias'"]),
        ("checkpoint.pt checkpoint.pt --key a.b", 2, [2, "'a.b'"]),
        ("state.pt state.pt --key a --key b --key c", 2, ["--key", 2, 3]),
        ("code.pt code.pt --key weight", 2, ["__builtin__.print"]),
    ],
)
def test_key_selects_one_tensor(files, arguments, exit_status, expected_values):
    process = run_rankdiff("tensor", *arguments.split(), cwd=files)
    assert process.returncode == exit_status
    assert_mentions(process.stderr, *expected_values)
