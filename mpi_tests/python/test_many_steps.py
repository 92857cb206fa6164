"""Jobs of several steps with AdamW: drift, the update, --exact, and the gate for CI."""

import json
import os
import shutil
from xml.etree import ElementTree

import pytest

from damaged_runs import DATA, assert_mentions, assert_rejected, edit_json, link_run, run_job, run_rankdiff


def compare_runs(directory, target, golden, *options):
    return run_job(directory, "compare", DATA / target, DATA / golden, *options)


def compare_with_rules(directory, target, golden, **rules):
    (directory / "config.json").write_text(json.dumps(rules))
    return compare_runs(directory, target, golden, "--config", directory / "config.json")


def test_round_off_under_autocast_is_drift(tmp_path):
    job = compare_runs(tmp_path, "autocast_eager", "autocast")
    assert job.verdict == "same" and job.summary["excuses"]["drift"] > 0


@pytest.mark.parametrize(
    "target, golden, step, expected_values",
    [
        ("fault_hf_norm_decay", "hf_adam", 0, ["target", "optimizer"]),
        ("fault_autocast_decay", "autocast", 3, [5, 21, "LlamaRMSNorm"]),
        ("fault_autocast_rate", "autocast", 3, ["21 of 21"]),
        ("fault_autocast_rate", "autocast_eager", 3, ["median"]),
    ],
)
def test_wrong_update_is_attributed_to_its_step(tmp_path, target, golden, step, expected_values):
    first = compare_runs(tmp_path, target, golden, "--steps", "0-4").summary["first_divergence"]
    assert (first["kind"], first["step"]) == ("update", step)
    assert_mentions(first["explanation"], *expected_values)
    assert first["module"].endswith("layers.0.input_layernorm" if "decay" in target else "embed_tokens")


def test_wrong_optimizer_argument_names_updated_weight(tmp_path):
    def modify(dump):
        calls = [entry for name, entry in dump["data"].items() if name.startswith("Tensor.addcdiv_")]
        calls[1]["input_kwargs"]["value"]["value"] *= 1.01

    run = link_run("hf_adam", tmp_path / "run")
    edit_json(next(run.glob("step2/*/dump.json")), modify)
    first = compare_runs(tmp_path, run, "hf_adam").summary["first_divergence"]
    assert (first["kind"], first["step"], first["module"]) == ("update", 2, "model.layers.0.self_attn.q_proj")
    assert_mentions(first["explanation"], "learning rate", "model.layers.0.self_attn.q_proj.weight")


def test_last_bit_difference_diverges_only_with_exact(tmp_path):
    name = "Module.model.layers.1.mlp.up_proj.Linear.forward.1"

    def modify(dump):
        dump["data"][name]["output"][0]["Mean"] *= 1 + 2e-7

    run = link_run("autocast", tmp_path / "run")
    edit_json(next(run.glob("step2/*/dump.json")), modify)
    assert compare_runs(tmp_path, "autocast", "autocast", "--exact").verdict == "same"
    first = compare_runs(tmp_path, run, "autocast", "--exact").summary["first_divergence"]
    assert (first["step"], first["node"]) == (2, name)
    default_job = compare_runs(tmp_path, run, "autocast")
    assert default_job.verdict == "same"
    assert_mentions(default_job.summary["first_inexact"], "step 2", "output.0", name)


def test_resumed_job_pairs_with_later_steps(tmp_path):
    for step in range(3, 12):
        shutil.copytree(DATA / f"autocast/step{step}", tmp_path / f"resumed/step{step - 3}")
    assert compare_runs(tmp_path, tmp_path / "resumed", "autocast", "--step-shift", 3, "--exact").verdict == "same"
    assert compare_runs(tmp_path, tmp_path / "resumed", "autocast", "--step-shift", 2, "--exact").verdict == "diverged"
    assert_rejected(compare_runs(tmp_path, "autocast", "autocast", "--step-shift", 12), "--step-shift 12")


def test_show_prints_drift_table_and_accepts_its_row_names(tmp_path):
    result = compare_runs(tmp_path, "fault_autocast_decay", "autocast", "--steps", "0-5").result
    table = run_rankdiff("show", result, "--drift").stdout.splitlines()[3:]
    lines = {line.split()[-1]: line.split()[:-1] for line in table}
    assert lines["step"] == list("012345") and lines["lm_head.weight"][:5] == ["0"] * 5
    assert lines["model.layers.0.input_layernorm.weight"][3:5] == ["0", "1.5*"]
    assert "parameters.weight" in run_rankdiff("show", result, "model.norm.weight").stdout
    assert run_rankdiff("show", compare_runs(tmp_path, "hf_adam", "hf_adam").result, "optimizer").returncode == 0


def test_markdown_and_junit_escape_dump_text(tmp_path):
    run = link_run("fault_norm_eps", tmp_path / "a<b>&`c")
    for target, element in ((run, "failure"), ("gpt_tp2_pp2", None)):
        job = compare_runs(tmp_path, target, "gpt_1", "--markdown", tmp_path / "v.md", "--junit", tmp_path / "v.xml")
        title, *rest = (tmp_path / "v.md").read_text().splitlines()
        assert title == f"**rankdiff: {job.verdict}**" and all(line[:4] in ("", "    ") for line in rest)
        case = ElementTree.parse(tmp_path / "v.xml").find("testsuite/testcase")
        assert case.get("name") == str(DATA / target)
        assert [child.tag for child in case] == [element, "system-out"][element is None :]
    compare_runs(tmp_path, "llama_cp2", "llama_1", "--ranks", 0, "--junit", tmp_path / "v.xml")
    assert ElementTree.parse(tmp_path / "v.xml").find("testsuite/testcase/error").get("type") == "inconclusive"


@pytest.mark.parametrize("name", ["a\ufffe\uffffb", os.fsdecode(b"a\xff\xc3b")], ids=["noncharacters", "not_utf8"])
def test_junit_replaces_characters_that_xml_forbids(tmp_path, name):
    run, junit = link_run("fault_norm_eps", tmp_path / name), tmp_path / "v.xml"
    assert compare_runs(tmp_path, run, "gpt_1", "--junit", junit).verdict == "diverged"
    assert ElementTree.parse(junit).find("testsuite/testcase").get("name") == str(tmp_path / "a\ufffd\ufffdb")


def test_accept_rule_covers_inherited_errors(tmp_path):
    node = compare_runs(tmp_path, "fault_gelu_tanh", "gpt_1").summary["first_divergence"]["node"]
    one_call = compare_with_rules(tmp_path, "fault_gelu_tanh", "gpt_1", accept=[{"call": node}])
    assert one_call.summary["first_divergence"]["micro_step"] == 1
    for rule in ({"module": "decoder.layers.2.mlp"}, {"call": "*gelu"}):
        job = compare_with_rules(tmp_path, "fault_gelu_tanh", "gpt_1", accept=[rule])
        assert job.verdict == "same" and job.summary["unjudged"].get("accepted", 0) > 0
    assert (
        compare_with_rules(tmp_path, "fault_hf_norm_decay", "hf_adam", accept=[{"call": "optimizer"}]).verdict == "same"
    )


@pytest.mark.parametrize("fault", ["fault_norm_eps", "fault_nan", "fault_no_allreduce"])
def test_accepting_rule_hides_no_other_fault(tmp_path, fault):
    assert compare_with_rules(tmp_path, fault, "gpt_1", accept=[{"call": "*gelu"}]).verdict == "diverged"


def test_unused_accept_rule_does_not_yield_same(tmp_path):
    job = compare_with_rules(tmp_path, "fault_hf_norm_decay", "hf_adam", accept=[{"module": "lm_head"}])
    assert job.verdict != "same"
    (unused_rule,) = job.summary["unused_rules"]
    assert '{"module":"lm_head"}' in unused_rule


def test_rule_may_name_steps_and_is_reported_if_it_matches_nothing(tmp_path):
    def modify(dump):
        dump["data"]["Module.lm_head.Linear.forward.0"]["output"][0]["Max"] *= 2

    run = link_run("autocast", tmp_path / "run")
    edit_json(next(run.glob("step2/*/dump.json")), modify)
    rule = {"call": "Module.lm_head.Linear.forward.0", "slot": "output.0"}
    assert compare_with_rules(tmp_path, run, "autocast", ignore=[{**rule, "steps": "1-2"}]).verdict == "same"
    assert compare_with_rules(tmp_path, run, "autocast", ignore=[{**rule, "steps": 3}]).verdict == "diverged"
    [line] = compare_with_rules(tmp_path, run, "autocast", ignore=[{"module": "model.layer.1.mlp"}]).summary[
        "unused_rules"
    ]
    assert "'model.layers.1.mlp'" in line


def test_batch_norm_over_different_micro_batches_is_diagnosed(tmp_path):
    def write_batches(name, batches):
        def make_tensor_record(rows, maximum):
            return {
                "type": "torch.Tensor",
                "dtype": "torch.float32",
                "shape": [rows, 64],
                "Max": maximum,
                "Min": -2.0,
                "Mean": 0.0,
                "Norm": 8 * rows**0.5,
            }

        data = {
            f"Module.norm.BatchNorm1d.forward.{k}": {
                "input_args": [make_tensor_record(rows, maximum)],
                "parameters": {"weight": make_tensor_record(1, 1.1)},
                "output": [make_tensor_record(rows, out)],
            }
            for k, (rows, maximum, out) in enumerate(batches)
        }
        (tmp_path / name).mkdir()
        (tmp_path / name / "dump.json").write_text(json.dumps({"task": "statistics", "level": "L0", "data": data}))
        return tmp_path / name

    job = compare_runs(
        tmp_path, write_batches("halves", [(4, 3.0, 2.5), (4, 2.0, 2.2)]), write_batches("whole", [(8, 3.0, 3.0)])
    )
    assert job.summary["first_divergence"]["diagnosis"] == "batch_statistics"


def test_gradients_are_compared_with_fsdp_flat_buffers(tmp_path):
    def quarter_gradient(dump):
        [gradient] = dump["data"]["Module.model.layers.2.mlp.up_proj.Linear.parameters_grad.0"]["weight"]
        gradient.update({key: gradient[key] / 4 for key in ("Max", "Min", "Mean", "Norm")})

    healthy = compare_runs(tmp_path, "hf_llama", "hf_llama_fsdp1")
    assert healthy.verdict == "same" and healthy.summary["target"]["coverage"]["gradients"]["judged"] == 39
    run = link_run("hf_llama", tmp_path / "run")
    edit_json(next(run.glob("step0/*/dump.json")), quarter_gradient)
    assert ".layers.2." in compare_runs(tmp_path, run, "hf_llama_fsdp1").summary["first_divergence"]["module"]
    first = compare_runs(tmp_path, "hf_llama_fsdp1", run).summary["first_divergence"]
    assert first["diagnosis"] == "flat_gradient_buffer"
    assert_mentions(first["explanation"], 9)
