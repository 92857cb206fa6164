"""msprobe's command line, and the .vis.db schema that its TensorBoard plugin requires."""

import json
import os
import re
import shutil
import sqlite3
from contextlib import closing

import pytest

from exporting import DATA, FAULTY_NODE, make_result, make_tensor_record, read_dump_file, run_rankdiff, write_run

COLUMNS = """id graph_id node_order node_name node_type up_node sub_nodes precision_index overflow_level micro_step_id
    matched_node_link stack_id parallel_merge_info matched_distributed modified input_data output_data data_source
    dump_data_dir step rank is_distributed""".split()


def read_database(path):
    """Returns the configuration, and each graph's nodes by name, with their stacks."""
    with closing(sqlite3.connect(path)) as database:
        database.row_factory = sqlite3.Row
        assert [column["name"] for column in database.execute("PRAGMA table_info(tb_nodes)")] == COLUMNS
        (config,) = database.execute("SELECT * FROM tb_config")
        graphs = {}
        query = "SELECT n.*, stack_info FROM tb_nodes n LEFT JOIN tb_stack s ON stack_id = s.id ORDER BY node_order"
        for node in database.execute(query):
            graphs.setdefault((node["data_source"], node["step"], node["rank"]), {})[node["node_name"]] = dict(node)
        return dict(config), graphs


def run_visualize(directory, target, golden=None, *options, **launch):
    runs = ["-tp", DATA / target, *(["-gp", DATA / golden] if golden else [])]
    run_rankdiff("graph_visualize", *runs, "-o", directory, *options, **launch)
    (path,) = directory.iterdir()
    assert re.fullmatch(rf"{'compare' if golden else 'build'}_\d{{14}}\.vis\.db", path.name)
    return read_database(path)


def traverse_postorder(graph, name="DefaultModel"):
    for child in json.loads(graph[name]["sub_nodes"] or "[]"):
        assert graph[child]["up_node"] == name
        yield from traverse_postorder(graph, child)
    yield name


def get_node_path(graph, name):
    return [*get_node_path(graph, graph[name]["up_node"]), name] if name else []


def check_consistency(config, graphs):
    sources = ["NPU", "Bench"] if config["graph_type"] == "compare" else ["NPU"]
    steps, ranks = json.loads(config["step_list"]), json.loads(config["rank_list"])
    assert set(graphs) == {(source, step, rank) for source in sources for step in steps for rank in ranks}
    for (source, step, rank), graph in graphs.items():
        assert list(traverse_postorder(graph)) == list(graph)
        assert graph["DefaultModel"]["up_node"] == ""
        for name, node in graph.items():
            assert node["id"] == f"{source}_{step}_{rank}_{name}"
            assert 0 <= node["micro_step_id"] < config["micro_steps"]
            assert node["precision_index"] in ([None, 0, 0.5, 1] if source == "NPU" else [None])
            assert isinstance(json.loads(node["stack_info"]) + json.loads(node["parallel_merge_info"]), list)
            if link := json.loads(node["matched_node_link"]):
                assert link == get_node_path(graphs["Bench" if source == "NPU" else "NPU", step, rank], link[-1])
            for slot, fields in {**json.loads(node["input_data"]), **json.loads(node["output_data"])}.items():
                assert slot.startswith(f"{name}.") and all(isinstance(field, str) for field in fields.values())
            for other, (_, counterpart) in json.loads(node["matched_distributed"]).get("nodes_info", {}).items():
                assert graphs[source, step, int(other)][counterpart]["is_distributed"] == 1


@pytest.mark.parametrize(
    "runs, ranks, steps",
    [
        ("gpt_tp2_pp2_dp2 gpt_1", [0, 2], [0]),
        ("gpt_1 gpt_tp2_pp2_dp2", [0], [0]),
        ("gpt_tp2_pp2_recompute gpt_pp4", [0], [0]),
        ("gpt_1 gpt_tp2_pp2_recompute", [0], [0]),
        ("stack_1 stack_fused", [0], [0]),
        ("steps_tp2_sp steps_1", [0], [0, 1]),
        ("gpt8_pp2_vpp2", [0], [0]),
        ("l1_tp2", [0], [0]),
        ("gpt_pp4/step0/rank3 gpt_tp2_pp2/step0/rank3", [3], [0]),
        ("l0_tp2_pp2", [0, 1, 2, 3], [0]),
    ],
)
def test_graphs_are_consistent(tmp_path, runs, ranks, steps):
    config, graphs = run_visualize(tmp_path, *runs.split())
    assert (json.loads(config["rank_list"]), json.loads(config["step_list"])) == (ranks, steps)
    check_consistency(config, graphs)


def test_golden_graph_is_the_golden_run_even_if_the_target_recomputes(tmp_path):
    golden = run_visualize(tmp_path, "gpt_tp2_pp2_recompute", "gpt_1")[1]["Bench", 0, 0]
    construct = read_dump_file("gpt_1", file="construct")
    modules = {name: parent for name, parent in construct.items() if re.fullmatch(r"Module.*\.forward\.\d+", name)}
    assert {name for name in golden if re.fullmatch(r"Module.*\.forward\.\d+", name)} == set(modules)
    for name, (parent, _) in modules.items():
        assert golden[name]["up_node"] == (parent if parent in modules else "DefaultModel")


def test_fault_has_precision_index_and_ranks(tmp_path):
    flags = "--rank_size 4 1 --tp 2 1 --pp 2 1 --vpp 2 --order tp-pp -lm -fm".split()
    graphs = run_visualize(tmp_path, "fault_no_allreduce", "gpt_1", *flags)[1]
    target = graphs["NPU", 0, 0]
    errors = [name for name, node in target.items() if node["precision_index"] == 1]
    assert next(name for name in errors if name.startswith("Module")) == FAULTY_NODE
    assert any(line.endswith(" 2-3") for line in json.loads(target[FAULTY_NODE]["parallel_merge_info"]))
    assert json.loads(target[FAULTY_NODE]["output_data"])[f"{FAULTY_NODE}.output.0"]["Result"] == "error"
    weight = json.loads(graphs["Bench", 0, 0][FAULTY_NODE]["input_data"])[f"{FAULTY_NODE}.parameters.weight"]
    assert float(weight["Norm"]) == read_dump_file("gpt_1")["data"][FAULTY_NODE]["parameters"]["weight"]["Norm"]
    links = [json.loads(node["matched_distributed"]) for node in target.values()]
    assert any("_rank2." in link["nodes_info"]["0"][1] for link in links if link)


@pytest.mark.parametrize("processes", [0, 2])
def test_ranks_of_an_unknown_layout_are_compared_one_by_one(tmp_path, processes):
    name = "Module.0.module.decoder.layers.1.mlp.MLP.forward.0"
    shutil.copytree(DATA / "l0_tp2_pp2", tmp_path / "run")
    dump = read_dump_file("l0_tp2_pp2", rank=2)
    dump["data"][name]["output"][0]["Norm"] *= 2
    (tmp_path / "run/step0/rank2/dump.json").write_text(json.dumps(dump))
    config, graphs = run_visualize(tmp_path / "out", tmp_path / "run", "l0_tp2_pp2", processes=processes)
    check_consistency(config, graphs)
    assert [graphs["NPU", 0, rank][name]["precision_index"] for rank in range(4)] == [0, 0, 1, 0]
    unequal = ["-tp", tmp_path / "run", "-gp", DATA / "l0_1", "-o", tmp_path / "out"]
    assert "--tp" in run_rankdiff("graph_visualize", *unequal, exit_status=2).stderr


def test_metrics_match_msprobe(tmp_path):
    name = "Torch.<b>'\"\\.0.forward"
    runs = [
        write_run(tmp_path / str(x), {name: {"input_args": [make_tensor_record()], "output": [make_tensor_record(x)]}})
        for x in (2.5, 2.0)
    ]
    node = run_visualize(tmp_path / "out", *runs)[1]["NPU", 0, 0][name]
    fields = json.loads(node["output_data"])[f"{name}.output.0"]
    keys = "Max diff", "Min diff", "L2norm diff", "NormRelativeErr", "shape"
    assert [fields[key] for key in keys] == ["0.5", "-0.5", "1", "25%", "[2, 3]"]


@pytest.mark.parametrize("flags", [[], ["-oc"]])
def test_overflow_levels_require_flag(tmp_path, flags):
    config, graphs = run_visualize(tmp_path, "fault_nan", None, *flags)
    assert config["overflow_check"] == len(flags)
    assert any(node["overflow_level"] == "critical" for node in graphs["NPU", 0, 0].values()) == bool(flags)


def test_layer_mapping_is_read(tmp_path):
    (tmp_path / "bad.yaml").write_text("[")
    arguments = ["graph_visualize", "-tp", DATA / "stack_renamed", "-gp", DATA / "stack_1", "-o", tmp_path / "out"]
    assert "bad.yaml" in run_rankdiff(*arguments, "-lm", tmp_path / "bad.yaml", exit_status=2).stderr


def test_mpirun_and_export_give_the_same_graphs(tmp_path):
    make_result(tmp_path, "gpt_dp2", "gpt_tp2")
    run_rankdiff("export", tmp_path / "result.h5", "--vis-db", tmp_path / "a.vis.db")
    assert run_visualize(tmp_path / "out", "gpt_dp2", "gpt_tp2", "-oc", processes=3) == read_database(
        tmp_path / "a.vis.db"
    )


def parse_progress(process):
    return [json.loads(line.split("PROGRESS: ")[1]) for line in process.stdout.splitlines() if "PROGRESS: " in line]


def test_logs_and_permissions_meet_plugin_requirements(tmp_path):
    umask = os.umask(0)
    try:
        flags = ["-gp", "", "-o", tmp_path / "out", "-progress_log", "-tensor_log"]
        process = run_rankdiff("graph_visualize", "-tp", DATA / "conv_1", *flags)
    finally:
        os.umask(umask)
    lines = parse_progress(process)
    assert lines[-1] == {"current_progress": 100, "process_running": False, "error_msg": []}
    assert all(line["process_running"] for line in lines[:-1])
    assert lines == sorted(lines, key=lambda line: line["current_progress"])
    assert ".output.0: pass" in process.stdout
    assert [path.stat().st_mode & 0o022 for path in tmp_path.rglob("*")] == [0, 0]


@pytest.mark.parametrize(
    "flags, message",
    [
        (["-gp", "absent"], "absent"),
        (["--rank_size", "3"], "3"),
        (["--file_type", "xml"], "xml"),
        (["-gp", DATA / "conv_1", "--file_type", "json"], "--golden_path"),
    ],
)
def test_error_is_written_to_progress_log(tmp_path, flags, message):
    arguments = ["-tp", DATA / "conv_1", "-o", tmp_path / "out", "-progress_log", *flags]
    last = parse_progress(run_rankdiff("graph_visualize", *arguments, exit_status=2))[-1]
    assert not last["process_running"] and message in last["error_msg"][0]
    assert list(tmp_path.iterdir()) == []


def test_file_type_json_writes_the_merged_run(tmp_path):
    flags = "--rank_size 4 --tp 2 --pp 2 --file_type json".split()
    run_rankdiff("graph_visualize", "-tp", DATA / "gpt_tp2_pp2", "-o", tmp_path / "out", *flags)
    files = sorted(str(path.relative_to(tmp_path / "out")) for path in tmp_path.rglob("*") if path.is_file())
    assert files == [f"step0/rank0/{name}.json" for name in ("construct", "dump", "stack")]
    assert read_dump_file(tmp_path / "out")["is_merged"] is True
    assert make_result(tmp_path, tmp_path / "out", "gpt_tp2_pp2")["verdict"] == "same"
