"""The layout check, the command line, and config and mapping files."""

import json
import re

import pytest

from damaged_runs import DATA, assert_rejected, run_job, run_job_with_and_without_mpi, run_rankdiff


@pytest.mark.parametrize(
    "run, options, expected_values",
    [
        ("gpt_tp2", "--tp 0", ["--tp", 0, 1048576]),
        ("gpt_tp2", "--pp -2", ["--pp", -2]),
        ("gpt_tp2", "--cp two", ["--cp", "two"]),
        ("gpt_tp2", "--tp 2 1 1", ["--tp", 3]),
        ("gpt_tp2", "--tp 4 1", ["--tp 4", "tp 2", "0-1"]),
        ("gpt_pp4", "--pp 2 1", ["--pp 2", "pp 4", "0-3"]),
        ("llama_cp2", "--cp 1", ["--cp 1", "cp 2"]),
        ("moe_ep2", "--ep 1", ["--ep 1", "ep 2"]),
        ("moe4_tp2_ep2_etp1", "--etp 2 1", ["--etp 2", "etp 1"]),
        ("gpt_dp2", "--ep 2 1", ["--ep 2", "experts"]),
        ("plain_ddp", "--tp 2 1", ["--tp 2", "ranks 0 and 1"]),
        ("l0_tp2_pp2", "--tp 3 1 --pp 1", ["tp 3", 4]),
        ("l0_tp2_pp2", "--tp 4 1 --pp 1", ["--tp 4", "ranks 0 and 3"]),
        ("l0_tp2_pp2", "", ["ranks 0 and 3", "--tp", "--pp"]),
        ("gpt_tp2", "--vpp 2 1", ["vpp 2", "--pp"]),
        ("gpt8_pp2_vpp2", "--vpp 4 1", ["--vpp 4", 2]),
        ("gpt_tp2", "--order tp-xp", ["--order", "'xp'"]),
        ("gpt_tp2", "--order tp-dp-tp", ["--order", "'tp'"]),
        ("gpt_tp2_pp2", "--order tp-dp", ["--order tp-dp", "pp"]),
        ("gpt_tp2_pp2", "--order pp-tp", ["--order pp-tp", "0,2", "0-1"]),
        ("gpt_tp2", "--rank-size 4 1", ["--rank-size 4", 2]),
        ("gpt_tp2", "--ranks 7", ["--ranks", "0-1"]),
        ("gpt_tp2", "--steps 3-5", ["--steps", 0]),
        ("gpt_tp2", "--steps 3-1", ["--steps", "'3-1'"]),
        ("gpt_tp2", "--step 0", ["--step", "--steps"]),
        ("gpt_tp2", "--steps 0 --steps 1", ["--steps"]),
        ("gpt_tp2", "third", [3]),
    ],
)
def test_invalid_option_error_names_option_and_values(tmp_path, run, options, expected_values):
    run_function = run_job_with_and_without_mpi if options == "--pp 2 1" else run_job
    job = run_function(tmp_path, "compare", DATA / run, DATA / "stack_1", *options.split())
    assert_rejected(job, *expected_values)


def test_options_may_precede_or_follow_paths(tmp_path):
    paths, options = [DATA / "l0_tp2_pp2", DATA / "l0_1"], "--tp 2 1 --pp 2 1 --order TP-PP --rank-size 4 1".split()
    before, after = run_job(tmp_path, "compare", *options, *paths), run_job(tmp_path, "compare", *paths, *options)
    assert before.verdict == "same" and before.summary == after.summary


def compare_with_file(directory, option, content, runs=("l0_tp2_pp2", "l0_1"), run_function=run_job):
    (directory / "settings").write_bytes(content.encode() if isinstance(content, str) else content)
    return run_function(directory, "compare", *(DATA / run for run in runs), option, directory / "settings")


LAYOUT = json.dumps({"tp": [2, 1], "pp": [2, 1], "rank_size": [4, 1]}, indent=1)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + LAYOUT.replace("\n", "\r\n"),
        LAYOUT.upper(),
        "// layouts\n" + LAYOUT,
        LAYOUT.replace("rank_size", "--rank-size"),
        LAYOUT.replace("2", '" 2"'),
        LAYOUT.replace("2", "2.0"),
    ],
)
def test_config_accepts_common_encodings_and_spellings(tmp_path, content):
    job = compare_with_file(
        tmp_path, "--config", content, run_function=run_job_with_and_without_mpi if "\r" in content else run_job
    )
    assert job.verdict == "same" and job.summary["target"]["layout"]["tp"] == 2


@pytest.mark.parametrize(
    "option, content, expected_values",
    [
        ("--config", '{"tolerance": []}', ["'tolerance'", "'tolerances'"]),
        ("--config", '{"round_off": {"mean": {"storge": 1}}}', ["mean", "'storge'", "'storage'"]),
        ("--config", '{"tp": 2, "TP": 2}', ["'tp'"]),
        ("--config", '{"tp": 2, "tp": 2}', ["'tp'"]),
        ("--config", '{"tp": {}}', ["tp", "object"]),
        ("--config", '{"exit_zero": "no"}', ["exit-zero"]),
        ("--config", '{"ignore": [{"why": "all"}]}', ["ignore"]),
        ("--config", '{"tp": 2,\n}', ["line 2"]),
        ("--config", "", ["JSON"]),
        ("--config", "{}".encode("utf-16"), ["UTF-8"]),
        ("--config", "[" * 1000, [16]),
        ("--layer-mapping", "Block:\nln: norm", ["line 2"]),
        ("--layer-mapping", "Block:\n  ln: norm\n  ln: up", ["line 3"]),
        ("--layer-mapping", "Block: {ln: norm", ["YAML"]),
        ("--layer-mapping", "- Block", ["line 1"]),
        ("--layer-mapping", "[" * 5000, ["YAML"]),
        ("--layer-mapping", "#" * (2 << 20), ["1 MB"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_file_error_names_file_and_value(tmp_path, option, content, expected_values):
    job = compare_with_file(tmp_path, option, content)
    assert_rejected(job, tmp_path / "settings", *expected_values)


# Deliberately wrong, because the correct pairs are also found without a mapping.
CROSSED = "RenamedBlock:\n  w1: down\n  w2: up\n"


@pytest.mark.parametrize(
    "content",
    [
        CROSSED,
        "\ufeff" + CROSSED.replace("\n", "\r\n"),
        CROSSED.encode("utf-16"),
        "---\n# crossed\n" + CROSSED.replace("down", "'down' # wrong") + "...\n",
        '{"RenamedBlock": {"w1": "down", "w2": "up"}}',
    ],
)
def test_mapping_accepts_common_encodings_and_styles(tmp_path, content):
    job = compare_with_file(tmp_path, "--layer-mapping", content, runs=("stack_renamed", "stack_1"))
    assert re.search(r"golden .* as Module.blocks.0.down.", run_rankdiff("show", job.result, "blocks.0.w1").stdout)


@pytest.mark.parametrize("content", ["", "\n# only a comment\n", "---\n"])
def test_empty_mapping_file_is_rejected(tmp_path, content):
    mapping = tmp_path / "mapping.yaml"
    mapping.write_text(content)
    process = run_rankdiff("compare", DATA / "stack_renamed", DATA / "stack_1", "--layer-mapping", mapping)
    assert process.returncode == 2 and f"{mapping}: the mapping file is empty" in process.stderr
