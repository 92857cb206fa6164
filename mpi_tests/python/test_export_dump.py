"""`export --dump`: against its source, against the records of a run on one device, and with injected faults."""

import json
import math
import random
import shutil

import pytest

from exporting import DATA, FAULTY_MODULE, make_result, make_tensor_record, read_dump_file, run_rankdiff, write_run


def export_dump(directory, *runs, options=()):
    make_result(directory, *runs, options=options)
    run_rankdiff("export", directory / "result.h5", "--dump", directory / "merged")
    return directory / "merged"


@pytest.mark.parametrize(
    "runs",
    [
        "gpt_tp4",
        "gpt_pp2_uneven",
        "gpt8_pp2_vpp2",
        "gpt_tp2_pp2_dp2",
        "gpt_tp2_pp2_recompute",
        "llama_tp2_cp2_pp2",
        "moe_ep2",
        "moe4_tp2_ep2_etp1",
        "bf16_tp2_pp2",
        "l0_tp2_pp2",
        "l1_tp2",
        "steps_tp2_sp",
        "plain_ddp",
        "gpt_tp2_pp2 gpt_1",
        "gpt_1 gpt_dp2",
        "gpt_1 gpt_tp2_pp2_recompute",
    ],
)
def test_dump_is_the_same_as_its_source(tmp_path, runs):
    source = runs.split()[0]

    def make_layout_options(*sizes):
        return ["--tp", *sizes, "--pp", *sizes] if source == "l0_tp2_pp2" else []

    merged = export_dump(tmp_path, *runs.split(), options=make_layout_options(2))
    self_comparison = make_result(tmp_path, source, source, options=make_layout_options(2))
    for pair, sizes in ((merged, source), (1, 2)), ((source, merged), (2, 1)):
        summary = make_result(tmp_path, *pair, options=make_layout_options(*sizes))
        assert (summary["verdict"], summary["nodes"]["warning"]) == ("same", 0)
        assert summary["steps"] == self_comparison["steps"]
        assert summary["coverage"]["module_slots_judged"] == summary["coverage"]["module_slots_paired"]
        # A merged dump omits only the communication calls.
        assert summary["nodes"]["pass"] >= 0.85 * self_comparison["nodes"]["pass"]


def test_records_match_single_device_run(tmp_path):
    merged = read_dump_file(export_dump(tmp_path, "gpt_tp2_pp2", "gpt_1"))["data"]
    modules = {name: entry for name, entry in read_dump_file("gpt_1")["data"].items() if ".layers." in name}
    weights = [(name, key) for name, entry in modules.items() for key in entry.get("parameters", {})]
    assert len(weights) > 50
    for name, key in weights:
        actual, expected = merged[name]["parameters"][key], modules[name]["parameters"][key]
        assert [actual[field] for field in ("shape", "dtype", "Max", "Min")] == [
            expected[field] for field in ("shape", "dtype", "Max", "Min")
        ]
        assert actual["Norm"] == pytest.approx(expected["Norm"], rel=1e-5)


def test_tied_weight_has_the_gradient_of_both_uses(tmp_path):
    merged = read_dump_file(export_dump(tmp_path, "gpt_pp4"))["data"]
    name = "Module.0.module.embedding.word_embeddings.VocabParallelEmbedding.parameters_grad.1"
    (actual,), (expected,) = merged[name]["weight"], read_dump_file("gpt_1")["data"][name]["weight"]
    assert actual["Mean"] == pytest.approx(expected["Mean"], abs=1e-6 * expected["Max"])
    assert actual["Max"] is None


def test_replicas_whose_tokens_have_equal_extremes_both_count(tmp_path):
    shutil.copytree(DATA / "moe_ep2", tmp_path / "run")
    name, second = "Module.0.module.GPTModel.forward.0", read_dump_file("moe_ep2", rank=1)
    tokens = second["data"][name]["input_args"][0] = read_dump_file("moe_ep2")["data"][name]["input_args"][0]
    (tmp_path / "run/step0/rank1/dump.json").write_text(json.dumps(second))
    merged = export_dump(tmp_path, tmp_path / "run")
    assert [path.name for path in (merged / "step0").iterdir()] == ["rank0"]
    assert read_dump_file(merged)["data"][name]["input_args"][0]["shape"] == [2, *tokens["shape"]]


def test_single_rank_round_trips(tmp_path):
    rng = random.Random(3)

    def make_value(depth):
        if depth > 0 and rng.random() < 0.4:
            return [
                *(rng.choice([None, make_value(depth - 1)]) for _ in range(rng.randint(0, 2))),
                make_value(depth - 1),
            ]
        scalars = [3, -(2**63), 2.0, 1e-30, -math.inf, True, 'a "b"\n<é>']
        return rng.choice(
            [
                make_tensor_record(rng.random(), [rng.randint(1, 9) for _ in range(rng.randint(0, 4))]),
                {"type": "torch.Size", "value": [2, 8]},
                *({"type": type(scalar).__name__, "value": scalar} for scalar in scalars),
            ]
        )

    entries = {
        f'Torch.f"\\{i % 5}.{i}.forward': {
            "input_args": [make_value(2), make_tensor_record()],
            "input_kwargs": {"a.b": make_value(0)},
            "output": [make_value(2)],
        }
        for i in range(100)
    }
    stack = ["File /a/net.py, line 9, in forward, \n y = self.fc(x)", "File /a/b.py, line 1, in <module>, \n run()"]
    merged = export_dump(tmp_path, write_run(tmp_path / "run", entries, stack))
    assert json.dumps(read_dump_file(merged)["data"]) == json.dumps(entries)
    assert read_dump_file(merged, file="stack") == {"0": [list(entries), stack]}


@pytest.mark.parametrize(
    "runs, module",
    [
        ("fault_no_allreduce gpt_1", FAULTY_MODULE),
        ("fault_norm_eps gpt_1", "decoder.layers.1.pre_mlp_layernorm"),
        ("fault_nan gpt_1", "decoder.layers.2.self_attention.linear_qkv"),
        ("fault_layer_offset gpt_1", "decoder.layers.2.input_layernorm"),
    ],
)
def test_fault_is_preserved_in_merged_dump(tmp_path, runs, module):
    merged = export_dump(tmp_path, *runs.split())
    assert make_result(tmp_path, merged, runs.split()[1])["first_divergence"]["module"] == module


@pytest.mark.parametrize("runs", ["moe_ep2 moe_1", "stack_1 stack_fused"])
def test_comparison_that_pooled_the_target_is_rejected(tmp_path, runs):
    make_result(tmp_path, *runs.split())
    error = run_rankdiff("export", tmp_path / "result.h5", "--dump", tmp_path / "merged", exit_status=2).stderr
    assert f"rankdiff merge {DATA / runs.split()[0]}" in error
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize(
    "run, golden, module",
    [
        ("gpt_tp2_sp", "gpt_1", None),
        ("llama_cp2", "llama_1", None),
        ("bf16_tp2_pp2", "bf16_1", None),
        ("fault_no_allreduce", "gpt_1", FAULTY_MODULE),
        ("fault_bit_flip", "gpt_1", "decoder.layers.2.mlp.linear_fc1"),
    ],
)
def test_merged_dump_is_compared_with_single_device_run(tmp_path, run, golden, module):
    divergence = make_result(tmp_path, export_dump(tmp_path, run), golden)["first_divergence"]
    assert (divergence and divergence["module"]) == module
