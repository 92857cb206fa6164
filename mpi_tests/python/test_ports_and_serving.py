"""Hugging Face against Megatron, and decoding against one pass: real runs with the same weights."""

import json
import shutil

import h5py
import numpy as np
import pytest

from damaged_runs import DATA, assert_mentions, edit_json, link_run, run_job, run_rankdiff


def compare_runs(directory, target, golden, *options):
    return run_job(directory, "compare", DATA / target, DATA / golden, *options)


@pytest.mark.parametrize(
    "first, second",
    [
        ("twin_llama", "llama_tp2_cp2_pp2"),
        ("twin_gpt2", "gpt_tp2_pp2"),
        ("twin_mixtral", "moe_ep2"),
        ("vit_port", "vit"),
        ("serve_decode", "serve_score"),
        ("serve_decode_steps", "serve_score"),
        ("rows_generate", "rows_right"),
        ("rows_generate", "rows_apart"),
        ("rows_generate", "rows_left"),
        ("rows_packed", "rows_apart"),
        ("twin_tensor_gpt2", "gpt_tensor"),
        ("serve_lora_merged", "serve_lora"),
        ("mistral_generate", "mistral_score"),
    ],
)
def test_healthy_pairs_are_the_same_whichever_is_the_target(tmp_path, first, second):
    for target, golden in ((first, second), (second, first)):
        job = compare_runs(tmp_path, target, golden)
        assert job.verdict == "same", job.stdout + job.stderr


@pytest.mark.parametrize(
    "target, golden, module, kind",
    [
        ("fault_twin_not_transposed", "gpt_1", "transformer.h.1.attn.c_proj", "value"),
        ("fault_no_allreduce", "twin_gpt2", "decoder.layers.2.mlp.linear_fc2", "missing_reduction"),
        ("fault_gelu_tanh", "twin_gpt2", "decoder.layers.2.mlp", "value"),
        ("twin_gpt2", "fault_gelu_tanh", "transformer.h.2.mlp.act", "value"),
        ("fault_rows_scale", "rows_generate", "model.layers.1.self_attn", "value"),
        ("fault_rows_token", "rows_generate", "", "input"),
        ("fault_twin_tensor_qkv_order", "gpt_tensor", "transformer.h.1.attn.c_attn", "parameter"),
        ("gpt_tensor", "fault_twin_tensor_qkv_order", "decoder.layers.1.self_attention.linear_qkv", "parameter"),
        ("fault_vit_port_scale", "vit", "net.blocks.1", "argument"),
        ("fault_mistral_generate_stale", "mistral_score", "model.layers.1.mlp.down_proj", "parameter"),
    ],
)
def test_fault_is_reported_with_target_module_name(tmp_path, target, golden, module, kind):
    first = compare_runs(tmp_path, target, golden).summary["first_divergence"]
    assert (first["module"], first["kind"]) == (module, kind)


def edit_run(directory, name, entry, modify):
    run = link_run(name, directory / "run")
    edit_json(next(run.glob("step0/*/dump.json")), lambda dump: modify(dump["data"], dump["data"][entry]))
    return run


def test_weight_of_another_layer_is_diagnosed(tmp_path):
    name = "Module.model.layers.{}.mlp.down_proj.Linear.forward.0"
    run = edit_run(
        tmp_path,
        "twin_llama",
        name.format(1),
        lambda data, entry: entry.update(parameters=data[name.format(2)]["parameters"]),
    )
    first = compare_runs(tmp_path, run, "llama_1").summary["first_divergence"]
    assert first["diagnosis"] == "wrong_weight"
    assert_mentions(first["explanation"], "1 of 27", "decoder.layers.2.mlp.linear_fc2.weight")


def test_last_token_logits_are_excluded_but_range_checked(tmp_path):
    summary = compare_runs(tmp_path, "mistral_generate", "mistral_score").summary
    assert summary["excuses"]["last_token"] > 0 and "logits" in summary["headline"]
    run = edit_run(
        tmp_path,
        "mistral_generate",
        "Module.lm_head.Linear.forward.2",
        lambda _, entry: entry["output"][0].update(Max=50.0),
    )
    assert compare_runs(tmp_path, run, "mistral_score").summary["first_divergence"]["module"] == "lm_head"


def test_modules_with_other_boundaries_do_not_hide_a_wrong_head(tmp_path):
    assert "other_boundary" in compare_runs(tmp_path, "vit_port", "vit").summary["excuses"]
    run = edit_run(
        tmp_path, "vit_port", "Module.net.head.Linear.forward.0", lambda _, entry: entry["output"][0].update(Max=50.0)
    )
    assert compare_runs(tmp_path, run, "vit").summary["first_divergence"]["module"] == "net.head"


def read_bases(result_path, module):
    """Returns the pairing bases of the forward calls of `module`."""
    with h5py.File(result_path) as file:
        strings = file["strings"].asstr()[:]
        names = strings[file["nodes/target_name"][:]]
        bases = file["names/basis"].asstr()[:][file["nodes/basis"][:]]
        return {basis for name, basis in zip(names, bases) if f".{module}." in name and ".forward" in name}


@pytest.mark.parametrize(
    "target, golden, line",
    [
        ("twin_llama", "llama_1", "model.layers.3.mlp.down_proj: decoder.layers.3.mlp.linear_fc2"),
        ("llama_1", "twin_llama", "decoder.layers.3.mlp.linear_fc2: model.layers.3.mlp.down_proj"),
    ],
)
def test_exported_mapping_round_trips(tmp_path, target, golden, line):
    inferred = compare_runs(tmp_path, target, golden)
    module = line.split(":")[0]
    assert read_bases(inferred.result, module) == {"weights"}
    run_rankdiff("export", inferred.result, "--mapping", tmp_path / "pairs.yaml")
    assert line in (tmp_path / "pairs.yaml").read_text()
    mapped = compare_runs(tmp_path, target, golden, "--layer-mapping", tmp_path / "pairs.yaml")
    assert (mapped.verdict, mapped.summary["unused_rules"]) == ("same", [])
    assert read_bases(mapped.result, module) == {"mapping"}


def test_leak_between_packed_documents_starts_at_their_boundary(tmp_path):
    first = compare_runs(tmp_path, "fault_rows_leak", "rows_apart").summary["first_divergence"]
    assert first["module"] == "model.layers.0.self_attn" and "boundary" in first["explanation"]


def test_tokens_in_one_run_are_reported(tmp_path):
    assert_mentions(compare_runs(tmp_path, "rows_generate", "rows_right").summary["headline"], "3 token(s)")
    run = shutil.copytree(DATA / "rows_apart", tmp_path / "run")
    for name in ("dump.json", "construct.json"):

        def drop_the_last_call(content):
            calls = content.get("data", content)
            for key in [key for key in calls if key.endswith(".2")]:
                del calls[key]

        edit_json(next(run.glob(f"step0/*/{name}")), drop_the_last_call)
    job = compare_runs(tmp_path, run, "rows_generate")
    assert job.verdict == "inconclusive" and "tokens_in_one_run" in job.reason_codes
    assert_mentions(job.summary["headline"], "9 token(s)")


def test_different_padding_is_inconclusive_unless_a_weight_differs(tmp_path):
    name = "Module.model.layers.1.mlp.down_proj.Linear.forward.0"
    run = link_run("rows_right", tmp_path / "run")  # without its tensors
    job = compare_runs(tmp_path, run, "rows_generate")
    assert job.verdict == "inconclusive" and "padding_in_statistics" in job.reason_codes
    edit_json(
        next(run.glob("step0/*/dump.json")), lambda dump: dump["data"][name]["parameters"]["weight"].update(Max=9)
    )
    assert (
        compare_runs(tmp_path, run, "rows_generate").summary["first_divergence"]["module"].endswith("1.mlp.down_proj")
    )


def test_continuation_steps_keep_their_tensors(tmp_path):
    job = compare_runs(tmp_path, "rows_steps", "rows_left")
    assert job.verdict == "same" and job.summary["tensors"]["fell_back_to_statistics"] == 0
    assert job.summary["log_probability_gaps"]["positions"] > 0


def test_rerouted_tokens_are_counted_by_layer_as_pytorch_counts_them(tmp_path):
    job = compare_runs(tmp_path, "routed_sdpa", "routed_eager")
    assert job.verdict == "same"
    expected = json.loads((DATA / "routed_sdpa/moved.json").read_text())
    assert {layer["module"]: layer["moved"] for layer in job.summary["rerouted_tokens"]} == expected
    assert sum(expected.values()) > 0
    assert (
        compare_runs(tmp_path, "fault_routed_router", "routed_eager").summary["first_divergence"]["module"]
        == "model.layers.1.mlp.gate"
    )


def write_calls(root, logits, call_ranges):
    """Writes a run of one linear layer, which computes `logits` in one call per slice in `call_ranges`."""
    directory = root / "step0/rank0"
    (directory / "dump_tensor_data").mkdir(parents=True)

    def make_tensor_record(name, array):
        np.save(directory / "dump_tensor_data" / f"{name}.npy", array)
        return {
            "type": "torch.Tensor",
            "dtype": "torch.float32",
            "shape": array.shape,
            "data_name": f"{name}.npy",
            "Max": float(array.max()),
            "Min": float(array.min()),
            "Mean": float(array.mean()),
            "Norm": float(np.linalg.norm(array)),
        }

    states = np.random.default_rng(0).normal(size=(*logits.shape[:2], 8)).astype(np.float32)
    weight = np.random.default_rng(1).normal(size=(logits.shape[2], 8)).astype(np.float32)
    data = {
        f"Module.head.Linear.forward.{k}": {
            "input_args": [make_tensor_record(f"in{k}", states[:, call_range].copy())],
            "parameters": {"weight": make_tensor_record("weight", weight)},
            "output": [make_tensor_record(f"out{k}", logits[:, call_range].copy())],
        }
        for k, call_range in enumerate(call_ranges)
    }
    (directory / "dump.json").write_text(json.dumps({"task": "tensor", "level": "L0", "data": data}))
    (directory / "construct.json").write_text(json.dumps(dict.fromkeys(data)))
    return root


def test_token_errors_match_numpy_and_start_at_first_decoded_token(tmp_path):
    random = np.random.default_rng(2)
    golden = random.normal(size=(2, 9, 40)).astype(np.float32)
    target = golden + (0.1 * random.normal(size=golden.shape) * (np.arange(9) >= 6)[:, None]).astype(np.float32)
    engine = write_calls(tmp_path / "engine", target, [np.s_[:6], np.s_[6:7], np.s_[7:8], np.s_[8:]])
    job = compare_runs(tmp_path, engine, write_calls(tmp_path / "trainer", golden, [np.s_[:]]))
    assert_mentions(job.summary["first_divergence"]["explanation"], 6)

    def compute_log_probabilities(logits):
        shifted = logits - np.log(np.exp(logits.astype(float)).sum(-1, keepdims=True))
        return np.take_along_axis(shifted, golden.argmax(-1)[..., None], -1)[..., 0]

    gaps = np.abs(compute_log_probabilities(target) - compute_log_probabilities(golden)).max(0)
    with h5py.File(job.result) as file:
        assert file["tokens/position"][:].tolist() == list(range(9))
        errors = np.linalg.norm(target - golden, axis=(0, 2)) / np.linalg.norm(golden, axis=(0, 2))
        assert file["tokens/relative_l2"][:] == pytest.approx(errors, rel=1e-4)
        assert file["tokens/log_probability_gap"][:] == pytest.approx(gaps, rel=1e-4)
    assert job.summary["log_probability_gaps"]["max"] == pytest.approx(gaps.max(), rel=1e-4)
