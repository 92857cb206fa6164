"""Mutated recordings with a known expected verdict: neither a false `same` nor a false alarm is allowed."""

import json
import os
import re
import shutil
import sys
import zlib
from pathlib import Path

import h5py
import pytest

from damaged_runs import (
    DATA,
    assert_mentions,
    assert_rejected,
    edit_json,
    edit_text,
    link_run,
    list_rank_directories,
    run_job,
    run_job_with_and_without_mpi,
    run_rankdiff,
)

sys.path.insert(0, str(Path(__file__).parents[2] / "src/python"))
import rankdiff_result  # noqa: E402

STATISTICS = ("Max", "Min", "Mean", "Norm")


def find_float_tensors(value):
    if isinstance(value, dict) and "shape" in value:
        return [value] if "float" in value["dtype"] else []
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [tensor for child in children for tensor in find_float_tensors(child)]


def edit_entries(directory, name, pattern, modify):
    def visit(dump):
        entries = [entry for key, entry in dump["data"].items() if re.search(pattern, key)]
        found.extend(entries)
        for entry in entries:
            modify(entry)

    found, run = [], link_run(name, directory / "run")
    for file in list(run.glob("step*/*/dump.json")):
        edit_json(file, visit)
    assert found
    return run


def make_scaler(factor, section=None):
    def modify(entry):
        for tensor in find_float_tensors(entry if section is None else entry[section]):
            tensor.update({key: tensor[key] * factor for key in STATISTICS})

    return modify


def get_first_divergence(directory, *runs):
    job = run_job(directory, "compare", *runs)
    assert job.verdict == "diverged", job.stdout + job.stderr
    return job.summary["first_divergence"]


def obfuscate_names(directory, name):
    def obfuscate_component(text):
        if text.isdigit() or text == "module":
            return text
        return f"{'X' if text[0].isupper() else 'x'}{zlib.crc32(text.encode())}"

    def rename(match):
        return f'"Module.{".".join(map(obfuscate_component, match[1].split(".")))}{match[2]}'

    return edit_text(
        link_run(name, directory / "disguised"),
        "*.json",
        lambda text: re.sub(r'"Module\.([^"]*?)(\.(?:forward|backward|parameters_grad))', rename, text),
    )


@pytest.mark.parametrize(
    "target, golden",
    [
        ("gpt_tp2_pp2", "gpt_1"),
        ("moe_ep2", "moe_1"),
        ("stack_fused", "stack_1"),
        ("fault_norm_eps", "gpt_1"),
        ("fault_no_dgrad_allreduce", "gpt_1"),
        ("fault_layer_offset", "gpt_1"),
        ("fault_replica_drift", "gpt_1"),
        ("fault_bf16_attention_scale", "bf16_1"),
        ("fault_expert_order", "moe_1"),
        ("fault_loss_scale", "gpt_1"),
    ],
)
def test_golden_module_names_do_not_change_result(tmp_path, target, golden):
    def get_diagnosis_fields(run):
        summary = run_job(tmp_path, "compare", DATA / target, run).summary
        first = summary["first_divergence"] or {}
        return summary["verdict"], [first.get(key) for key in ("module", "kind", "ranks", "direction")]

    assert get_diagnosis_fields(obfuscate_names(tmp_path, golden)) == get_diagnosis_fields(DATA / golden)


@pytest.mark.parametrize(
    "target, golden", [("gpt_tp2_pp2", "gpt_1"), ("gpt_dp2", "gpt_1"), ("llama_cp4", "llama_1"), ("moe_ep2", "moe_1")]
)
def test_quartered_gradient(tmp_path, target, golden):
    run = edit_entries(tmp_path, target, r"layers\.1\.self_attention\.linear_proj.*parameters_grad", make_scaler(0.25))
    assert get_first_divergence(tmp_path, run, DATA / golden)["module"].endswith("self_attention.linear_proj")


@pytest.mark.parametrize(
    "pattern, shape", [("parameters_grad", [64, 96]), ("parameters_grad", [64, 128]), ("backward", [24, 2, 48])]
)
def test_gradient_of_the_wrong_shape(tmp_path, pattern, shape):
    def reshape(entry):
        find_float_tensors(entry["weight"] if "weight" in entry else entry["output"])[0]["shape"] = shape

    run = edit_entries(tmp_path, "gpt_tp2", r"layers\.2\.mlp\.linear_fc1.*" + pattern, reshape)
    first = get_first_divergence(tmp_path, run, DATA / "gpt_1")
    assert (first["module"], first["kind"]) == ("decoder.layers.2.mlp.linear_fc1", "structure")


@pytest.mark.parametrize(
    "target, golden, call",
    [
        ("gpt_tp2_pp2", "gpt_1", r"__imul__\.\d\.forward"),
        ("gpt_dp2", "gpt_1", r"__imul__\.\d\.forward"),
        ("gpt_tp2", "gpt_1", r"GPTModel\.forward"),
        ("plain_ddp", "plain_1", r"Tensor\.mean\.\d\.forward"),
    ],
)
def test_loss_that_is_doubled_while_the_backward_pass_agrees(tmp_path, target, golden, call):
    first = get_first_divergence(
        tmp_path, edit_entries(tmp_path, target, call, make_scaler(2, "output")), DATA / golden
    )
    assert first["module"] == "" and first["kind"] == "scale"


@pytest.mark.parametrize("entries", [r"^Module.*(backward|parameters_grad)", r"backward|parameters_grad"])
def test_gradients_at_a_scale_that_the_loss_does_not_have(tmp_path, entries):
    run = edit_entries(tmp_path, "gpt_dp2", entries, make_scaler(0.5))
    first = get_first_divergence(tmp_path, run, DATA / "gpt_1")
    assert (first["kind"], first["direction"]) == ("scale", "backward")


def test_epsilon_that_is_off_by_the_number_of_ranks(tmp_path):
    def quadruple_epsilon(entry):
        (epsilon,) = (item for item in entry["input_args"] if isinstance(item, dict) and item["type"] == "float")
        epsilon["value"] *= 4

    run = edit_entries(tmp_path, "bf16_tp2_pp2", r"layer_norm\.1\.forward", quadruple_epsilon)
    first = get_first_divergence(tmp_path, run, DATA / "bf16_1")
    assert (first["module"], first["kind"]) == ("decoder.layers.0.pre_mlp_layernorm", "argument")


@pytest.mark.parametrize("name, fraction", [("gpt_1", 0.33), ("gpt_tp2", 0.7), ("stack_renamed", 0.33), ("l0_1", 0.1)])
def test_dump_shorter_than_construct_file_is_reported(tmp_path, name, fraction):
    def truncate_entries(dump):
        dump["data"] = dict(list(dump["data"].items())[: int(len(dump["data"]) * fraction)])

    run = link_run(name, tmp_path / "run")
    for directory in list_rank_directories(run):
        edit_json(directory / "dump.json", truncate_entries)
    for arguments in (
        ["compare", run, DATA / name],
        ["compare", DATA / name, run],
        ["compare", run, run],
        ["merge", run],
    ):
        job = run_job(tmp_path, *arguments)
        assert job.exit_status == 2 and "construct.json" in job.not_compared, job.stdout
        assert job.verdict == "incomplete" or "truncated_dump" in job.reason_codes


def convert_like_jq(text):
    return text.replace("NaN", "null").replace("Infinity", "1.7976931348623157e+308")


def test_infinities_and_nans_as_jq_saves_them(tmp_path):
    run = edit_text(link_run("fault_nan", tmp_path / "run"), "dump.json", convert_like_jq)
    for arguments in (["compare", run, DATA / "gpt_1"], ["merge", run]):
        first = run_job(tmp_path, *arguments).summary["first_divergence"]
        assert (first["module"], first["kind"]) == ("decoder.layers.2.self_attention.linear_qkv", "non_finite")
    only_nans = edit_text(
        link_run("fault_nan", tmp_path / "nans"), "dump.json", lambda text: re.sub("NaN|-?Infinity", "null", text)
    )
    assert run_job(tmp_path, "merge", only_nans).verdict == "inconclusive"
    healthy = edit_text(link_run("gpt_tp2_pp2", tmp_path / "healthy"), "dump.json", convert_like_jq)
    assert run_job(tmp_path, "compare", healthy, DATA / "gpt_1").verdict == "same"


@pytest.mark.parametrize("files", ["*.json", "dump.json", "construct.json"])
def test_sorted_keys_are_rejected(tmp_path, files):
    run = edit_text(
        link_run("gpt_1", tmp_path / "run"), files, lambda text: json.dumps(json.loads(text), sort_keys=True)
    )
    job = run_job(tmp_path, "compare", run, DATA / "gpt_1")
    assert_rejected(job, "sort_keys")


def test_stale_proc_directory_is_rejected(tmp_path):
    (first,) = list_rank_directories(link_run("stack_1", tmp_path / "run"))
    second = shutil.copytree(first, first.with_name("proc1"))
    os.utime(second / "dump.json", (0, 0))
    job = run_job(tmp_path, "compare", tmp_path / "run", DATA / "stack_1")
    assert_rejected(job, second, "--rank-size 2")
    assert run_job(tmp_path, "merge", tmp_path / "run", "--rank-size", 2).summary["target"]["layout"]["dp"] == 2


@pytest.mark.parametrize("order", [1, -1])
def test_optimizers_with_other_parameter_groups(tmp_path, order):
    job = run_job(tmp_path, "compare", *[DATA / "adam_two_groups", DATA / "adam_one_group"][::order])
    assert job.verdict == "same", job.stdout
    calls = job.summary["golden"]["coverage"]["optimizer_calls"]
    assert calls["judged"] == calls["recorded"] > 100


def test_integer_output_has_no_overflow_level_and_no_mean(tmp_path):
    small = {
        "type": "torch.Tensor",
        "dtype": "torch.float32",
        "shape": [4],
        "Max": 1,
        "Min": -0.5,
        "Mean": 0.1,
        "Norm": 1.2,
    }
    count = {
        "type": "torch.Tensor",
        "dtype": "torch.int64",
        "shape": [2],
        "Max": 9000,
        "Min": 1,
        "Mean": None,
        "Norm": None,
    }
    directory = tmp_path / "run/step0/rank0"
    directory.mkdir(parents=True)
    entry = {"input_args": [small], "output": [small, {"type": "int", "value": 4096}, count]}
    (directory / "dump.json").write_text(json.dumps({"task": "statistics", "data": {"Tensor.size.0.forward": entry}}))
    job = run_job(tmp_path, "merge", tmp_path / "run")
    shown = run_rankdiff("show", job.result, "Tensor.size.0.forward").stdout
    assert "overflow" not in shown and "nan" not in shown and re.search(r"max 9000 +min 1 +mean - +norm -", shown)


def test_inconclusive_reason_appears_in_all_outputs(tmp_path):
    job = run_job_with_and_without_mpi(
        tmp_path, "compare", DATA / "llama_cp2", DATA / "llama_1", "--ranks", 0, "--exit-zero"
    )
    reason = job.summary["doubts"][0]
    why = reason["why"]
    assert reason["code"] == "output_coverage"
    assert_mentions(why, 0, 2, "target")
    assert job.exit_status == 2 and job.stdout.startswith(f"INCONCLUSIVE: {why}")
    assert_mentions(job.summary["headline"], "0 of 2", "54 of 54")
    assert run_rankdiff("show", job.result).stdout == job.stdout
    with h5py.File(job.result) as file:
        assert file.attrs["verdict"] == "inconclusive" and why in file.attrs["headline"]
    result = rankdiff_result.load(job.result)
    assert (result.verdict, result.doubts.iloc[0].to_dict()) == ("inconclusive", reason)
    assert_mentions(reason["remedy"], "ranks")
    assert list(result.coverage.loc["target", "gradients"]) == [0, 54]


def test_unmatched_nodes_are_counted_by_reason(tmp_path):
    job = run_job(tmp_path, "compare", DATA / "gpt_tp2", DATA / "gpt_1")
    assert set(job.summary["unmatched"]) == {"communication", "other_calls"}
    assert_mentions(job.stdout, *job.summary["unmatched"].values())
