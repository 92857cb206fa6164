"""Accelerator behavior, emulated on CPU ranks: it must neither cause a false alarm nor mask a fault."""

import json

import h5py
import pytest

from damaged_runs import DATA, assert_mentions, assert_rejected, edit_json, edit_text, link_run, run_job, run_rankdiff


def compare_runs(directory, target, golden, *options):
    return run_job(directory, "compare", DATA / target, DATA / golden, *options)


@pytest.mark.parametrize(
    "target, golden, options, layout",
    [
        ("dev_te_tp2_pp2_sp", "gpt_1", [], {"tp": 2, "pp": 2}),
        ("dev_overlap_dp2", "gpt_1", [], {"dp": 2}),
        ("dev_grouped_ep2", "moe_1", [], {"dp": 2, "ep": 2}),
        ("dev_deepep_ep2", "moe_1", [], {"dp": 2, "ep": 2}),
        ("dev_hybrid_cp4", "llama_1", [], {"cp": 4, "dp": 1}),
        ("dev_l1_ring_cp2", "dev_l1_1", [], {"cp": 2, "pp": 1}),
        ("l1_ring_cp2_pp2", "l1_ring_1", [], {"cp": 2, "pp": 2}),
        ("l0_overlap_dp2", "l0_1", [], {"dp": 2}),
        ("dev_tf32_tp2", "gpt_1", ["--matmul", "TF32", "fp32"], {"tp": 2}),
        ("dev_micro_grads_dp2", "gpt_1", [], {"dp": 2}),
        ("dev_distopt_tp2_dp2_no_stack", "steps_1", [], {"tp": 2, "dp": 2}),
        ("dev_fp16_tp2_pp2", "dev_fp16_1", [], {"tp": 2, "pp": 2}),
    ],
)
def test_healthy_runs_are_the_same_without_layout_flags(tmp_path, target, golden, options, layout):
    job = compare_runs(tmp_path, target, golden, *options)
    assert job.verdict == "same", job.stdout + job.stderr
    assert layout.items() <= job.summary["target"]["layout"].items()


@pytest.mark.parametrize(
    "target, golden, options, module",
    [
        ("fault_dev_overlap_wgrad_gain", "gpt_1", [], "2.mlp.linear_fc1"),
        ("fault_dev_grouped_expert_order", "dev_grouped_ep2", ["--matmul", "fp8"], "2.mlp.experts.linear_fc1"),
        ("fault_dev_grouped_expert_order", "moe_1", ["--matmul", "fp8"], "2.mlp.experts.linear_fc1"),
        ("fault_dev_tf32_norm_eps", "gpt_1", ["--matmul", "tf32"], "1.pre_mlp_layernorm"),
        ("fault_dev_fp16_no_dgrad_allreduce", "dev_fp16_1", [], "1.mlp.linear_fc1"),
    ],
)
def test_fault_in_accelerator_run_is_found(tmp_path, target, golden, options, module):
    assert compare_runs(tmp_path, target, golden, *options).summary["first_divergence"]["module"].endswith(module)


def test_scaled_last_gradient_of_bucket_is_found(tmp_path):
    def scale_gradient(dump):
        gradient = dump["data"][
            "Module.0.module.decoder.layers.1.mlp.linear_fc1.ColumnParallelLinear.parameters_grad.0"
        ]
        gradient["weight"][0].update({key: gradient["weight"][0][key] * 1.1 for key in ("Max", "Min", "Mean", "Norm")})

    run = link_run("dev_overlap_dp2", tmp_path / "run")
    edit_json(run / "step0/rank0/dump.json", scale_gradient)
    first = compare_runs(tmp_path, run, "gpt_1").summary["first_divergence"]
    assert (first["module"], first["kind"]) == ("decoder.layers.1.mlp.linear_fc1", "scale")


@pytest.mark.parametrize("pattern", ["layers.1.mlp.linear_fc2", "layers"])
def test_halved_gradients_diverge_without_recorded_collectives(tmp_path, pattern):
    def halve_gradients(dump):
        for name, entry in dump["data"].items():
            if pattern in name and "parameters_grad" in name:
                entry["weight"][0].update({key: entry["weight"][0][key] / 2 for key in ("Max", "Min", "Mean", "Norm")})

    run = link_run("gpt_dp2", tmp_path / "run")
    for file in list(run.glob("step0/*/*.json")):
        edit_json(
            file,
            lambda content: [
                part.pop(name)
                for part in [content.get("data", content)]
                for name in list(part)
                if name.count(".") == 3 and not name.startswith("Module.")
            ],
        )
    assert compare_runs(tmp_path, run, "l0_1").verdict == "same"
    edit_json(run / "step0/rank0/dump.json", halve_gradients)
    assert compare_runs(tmp_path, run, "l0_1").verdict == "diverged"


def test_tf32_round_off_is_diagnosed(tmp_path):
    first = compare_runs(tmp_path, "dev_tf32_tp2", "gpt_1").summary["first_divergence"]
    assert first["diagnosis"] == "matmul_tf32" and "--matmul tf32" in first["explanation"]
    assert compare_runs(tmp_path, "fault_norm_eps", "gpt_1").summary["first_divergence"]["diagnosis"] == "none"
    assert_rejected(compare_runs(tmp_path, "gpt_1", "gpt_1", "--matmul", "fp4"), "--matmul", "fp4")


def test_dialect_supplies_the_precision_only_on_an_accelerator(tmp_path):
    on_cpu = compare_runs(tmp_path, "dev_te_tp2_pp2_sp", "gpt_1").summary["target"]
    assert (on_cpu["dialects"], on_cpu["matmul"]) == (["Megatron", "PyTorch", "Transformer Engine"], "fp32")
    run = edit_text(
        link_run("dev_tf32_tp2", tmp_path / "run"),
        "stack.json",
        lambda text: text.replace("/tensor_parallel/layers.py", "/transformer_engine/pytorch/linear.py"),
    )
    job = compare_runs(tmp_path, run, "gpt_1")
    assert (job.verdict, job.summary["target"]["matmul"]) == ("same", "tf32")
    assert compare_runs(tmp_path, run, "gpt_1", "--matmul", "fp32").verdict == "diverged"


def test_config_adds_a_dialect(tmp_path):
    run = edit_text(
        link_run("dev_micro_grads_dp2", tmp_path / "run"),
        "dump.json",
        lambda text: text.replace('"mindtorch"', '"custom"'),
    )
    config = tmp_path / "config.json"
    config.write_text(
        json.dumps({"dialects": [{"name": "Custom", "signs": {"frameworks": "custom"}, "records_own_gradients": True}]})
    )
    assert "Custom" in compare_runs(tmp_path, run, "gpt_1", "--config", config).summary["target"]["dialects"]
    assert "Custom" not in compare_runs(tmp_path, "gpt_1", "gpt_1", "--config", config).summary["target"]["dialects"]


def test_overflow_is_suppressed_only_if_both_runs_overflow(tmp_path):
    summary = compare_runs(tmp_path, "dev_fp16_tp2_pp2", "dev_fp16_1").summary
    assert summary["excuses"]["shared_overflow"] > 0 and any("fp16" in exclusion for exclusion in summary["left_out"])

    def add_overflow(dump):
        layer = next(entry for key, entry in dump["data"].items() if "linear_fc1" in key and ".forward" in key)
        layer["output"][0].update(Max=float("inf"))

    run = link_run("dev_fp16_1", tmp_path / "run")
    edit_json(next(run.glob("step0/*/dump.json")), add_overflow)
    first = compare_runs(tmp_path, run, "dev_fp16_tp2_pp2").summary["first_divergence"]
    assert (first["step"], first["kind"], first["direction"]) == (0, "non_finite", "forward")


def test_sliced_tensors_of_different_layouts_are_inconclusive(tmp_path):
    job = compare_runs(tmp_path, "dev_slice_tp2", "gpt_1")
    assert job.verdict == "inconclusive" and "sliced_tensors" in job.reason_codes

    def double_maximum(dump):
        next(entry for key, entry in dump["data"].items() if "linear_fc1" in key)["output"][0]["Max"] *= 2

    run = link_run("dev_slice_tp2", tmp_path / "run")
    edit_json(run / "step0/rank1/dump.json", double_maximum)
    assert compare_runs(tmp_path, run, "dev_slice_tp2").verdict == "diverged"


def write_port(root, framework, prefix, layer, calls):
    """One layer of a model without recorded weights. `calls` are (name, module or None, inputs, output)."""

    def make_tensor_record(n):
        return {
            "type": "torch.Tensor",
            "dtype": "torch.float32",
            "shape": [8, 64],
            "Max": 1.37 * n,
            "Min": -1.21 * n,
            "Mean": 0.013 * n,
            "Norm": 9.7 * n,
        }

    stack, block = f"{prefix}.encoder.Stack.forward.0", f"{prefix}.encoder.layers.{layer}.Block.forward.0"
    parents, data = {stack: None, block: stack}, {}
    for name, module, inputs, output in calls:
        inner = module and f"{prefix}.encoder.layers.{layer}.{module}.forward.0"
        parents.update({inner: block} if inner else {})
        parents[name] = inner or block
        data[name] = {"input_args": list(map(make_tensor_record, inputs)), "output": [make_tensor_record(output)]}
        if inner:
            data[inner] = data[name]
    data.update(
        {
            name: {"input_args": [make_tensor_record(1)], "output": [make_tensor_record(calls[-1][-1])]}
            for name in (block, stack)
        }
    )
    directory = root / "step0/rank0"
    directory.mkdir(parents=True)
    (directory / "dump.json").write_text(
        json.dumps({"task": "statistics", "level": "mix", "framework": framework, "data": data})
    )
    (directory / "construct.json").write_text(json.dumps(parents))
    return root


def test_another_framework_pairs_by_values_and_by_the_mapping(tmp_path):
    def write_pair(name, attention):
        return (
            write_port(
                tmp_path / name,
                "mindspore",
                "Cell",
                4,
                [
                    ("Primitive.norm.RmsNorm.0.forward", None, [2, 1], 3),
                    ("Primitive.sum.AllReduce.0.forward", "reduce.Reduce", [3], 4),
                    ("Functional.flash.0.forward", None, [4], attention),
                ],
            ),
            write_port(
                tmp_path / f"{name}_golden",
                "pytorch",
                "Module",
                0,
                [
                    ("NPU.npu_rms_norm.0.forward", None, [1, 2], 3),
                    ("Distributed.all_reduce.0.forward", None, [3], 4),
                    ("NPU.fusion.0.forward", "core.Flash", [4], 5),
                ],
            ),
        )

    healthy = compare_runs(tmp_path, *write_pair("healthy", 5))
    assert healthy.verdict == "same" and set(healthy.summary["unmatched"]) <= {"other_modules"}
    (tmp_path / "names.yaml").write_text("Stack: {layers.4: layers.0}\nBlock: {flash: core.fusion, gone: lost}\n")
    faulty = compare_runs(tmp_path, *write_pair("faulty", 6), "--layer-mapping", tmp_path / "names.yaml")
    assert faulty.summary["first_divergence"]["node"] == "Functional.flash.0.forward"
    with h5py.File(faulty.result) as result:
        basis = result["nodes/basis"][faulty.summary["first_divergence"]["row"]]
        assert result["names/basis"].asstr()[basis] == "mapping"
    (unused_rule,) = faulty.summary["unused_rules"]
    assert_mentions(unused_rule, "Block", "gone", "lost")


@pytest.mark.parametrize("name", ["float8_e8m0fnu", "npu_format_enum"])
def test_device_tensor_files_are_decoded_exactly(name):
    files = DATA / "device_files"
    assert run_rankdiff("tensor", files / f"{name}.pt", files / f"{name}.npy", "--rtol", 0, "--atol", 0).returncode == 0
