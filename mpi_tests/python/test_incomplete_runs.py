"""Dumps of crashed and partly recorded jobs; see docs/incomplete-runs.md."""

import json
import random
import shutil

import h5py
import pytest

from damaged_runs import (
    DATA,
    assert_mentions,
    assert_rejected,
    edit_json,
    get_recording,
    link_run,
    list_rank_directories,
    replace_file,
    run_job,
    run_job_with_and_without_mpi,
    stop_rank,
    stop_rank_before,
)

PAIRS = [
    ("gpt_tp2_pp2", "gpt_1"),
    ("gpt_tp2_pp2", "gpt_tp2_pp2"),
    ("gpt_1", "gpt_tp2_pp2"),
    ("gpt_pp4", "gpt_1"),
    ("gpt_dp2", "gpt_1"),
    ("gpt8_pp2_vpp2", "gpt8_1"),
    ("l0_tp2_pp2", "l0_1"),
    ("stack_tp2", "stack_1"),
    ("llama_cp2", "llama_1"),
    ("gpt_tp2_pp2_dp2", "gpt_1"),
    ("gpt_tp2_pp2_recompute", "gpt_1"),
]


def stop_at_random_call(directory, rng):
    """Truncates a rank after the first calls, which show no layout, and before the last expected call (a gradient)."""
    names = get_recording(directory).names
    last_gradient = max(index for index, name in enumerate(names) if "parameters_grad" in name)
    stop_rank(directory, rng.randrange(20, last_gradient), inputs_first=rng.random() < 0.5)


@pytest.mark.parametrize("seed", range(4 * len(PAIRS)))
def test_ranks_that_stop_anywhere_make_a_run_incomplete(tmp_path, seed):
    rng = random.Random(seed)
    name, other = PAIRS[seed % len(PAIRS)]
    directories = list_rank_directories(link_run(name, tmp_path / "run"))
    ranks = rng.sample(range(len(directories)), rng.randint(1, len(directories)))
    for rank in ranks:
        stop_at_random_call(directories[rank], rng)
    side, order = rng.choice([("target", 1), ("golden", -1)])
    sizes = [2, 1][::order]
    flags = ["--tp", *sizes, "--pp", *sizes] if name.startswith("l0_") else []  # L0 shows no groups
    job = run_job(tmp_path, "compare", *[tmp_path / "run", DATA / other][::order], *flags)
    assert (job.exit_status, job.verdict) == (2, "incomplete"), job.stdout + job.stderr
    assert job.stopped_ranks and job.stopped_ranks <= {(side, rank) for rank in ranks}


@pytest.mark.parametrize("seed", range(6))
def test_two_runs_that_both_stop_are_incomplete(tmp_path, seed):
    rng = random.Random(seed)
    runs = [link_run(name, tmp_path / side) for side, name in zip("ab", PAIRS[seed % 2])]
    for directory in list_rank_directories(runs[0]) + list_rank_directories(runs[1]):
        stop_at_random_call(directory, rng)
    assert run_job(tmp_path, "compare", *runs).verdict == "incomplete"
    assert run_job(tmp_path, "merge", runs[0]).verdict == "incomplete"


@pytest.mark.parametrize("golden", ["gpt_1", "gpt_tp2_pp2"])
@pytest.mark.parametrize(
    "fault, module",
    [
        ("fault_norm_eps", "decoder.layers.1.pre_mlp_layernorm"),
        ("fault_no_allreduce", "decoder.layers.2.mlp.linear_fc2"),
        ("fault_nan", "decoder.layers.2.self_attention.linear_qkv"),
    ],
)
def test_fault_before_the_stop_is_found(tmp_path, fault, module, golden):
    rng = random.Random(fault + golden)
    for directory in list_rank_directories(link_run(fault, tmp_path / "run")):
        names = get_recording(directory).names
        first_pass = names.index("Module.0.module.GPTModel.forward.0")
        stop_rank(directory, rng.randrange(first_pass - 5, len(names) - 10))
    job = run_job(tmp_path, "compare", tmp_path / "run", DATA / golden)
    assert (job.exit_status, job.summary["first_divergence"]["module"]) == (1, module)
    assert job.stopped_ranks


def test_stopped_rank_is_reported_with_its_last_call(tmp_path):
    call = "Distributed.all_reduce.3.forward"
    stop_rank_before(link_run("gpt_tp2_pp2", tmp_path / "run") / "step0/rank3", call)
    job = run_job_with_and_without_mpi(tmp_path, "compare", tmp_path / "run", DATA / "gpt_1", "--exit-zero")
    assert job.exit_status == 2 and job.stdout.startswith("INCOMPLETE") and call in job.stdout
    assert job.summary["stopped_early"] == [{"side": "target", "step": 0, "rank": 3, "last_call": call}]
    with h5py.File(job.result) as result:
        assert list(result["ranks/stopped_early"]) == [1, 1, 1, 2, 1]  # unrecorded, no, yes
        assert result["strings"][result["ranks/last_call"][3]].decode() == call


@pytest.mark.parametrize("ranks", [[0], [1], [0, 1], [2, 3]])
def test_ranks_that_never_flushed(tmp_path, ranks):
    directories = list_rank_directories(link_run("gpt_tp2_pp2", tmp_path / "run"))
    for rank in ranks:
        stop_rank(directories[rank], 0)
    job = run_job(tmp_path, "compare", tmp_path / "run", DATA / "gpt_1")
    assert (job.verdict, job.stopped_ranks) == ("incomplete", {("target", rank) for rank in ranks})


def test_early_stop_requires_layout_options(tmp_path):
    for directory in list_rank_directories(link_run("gpt_tp2", tmp_path / "run")):
        stop_rank(directory, 3)
    arguments = ["compare", tmp_path / "run", DATA / "gpt_1"]
    assert_rejected(run_job(tmp_path, *arguments), "--tp", "--pp")
    assert run_job(tmp_path, *arguments, "--tp", 2, 1, "--pp", 1).verdict == "incomplete"


def test_truncated_run_with_smaller_micro_batches_is_incomplete(tmp_path):
    stop_rank(list_rank_directories(link_run("plain_1", tmp_path / "run"))[0], 30)
    assert run_job(tmp_path, "compare", tmp_path / "run", DATA / "plain_whole", "--steps", 0).verdict == "incomplete"


def test_steps_in_one_run_are_inconclusive(tmp_path):
    shutil.rmtree(link_run("plain_ddp", tmp_path / "run") / "step1")
    job = run_job_with_and_without_mpi(tmp_path, "compare", tmp_path / "run", DATA / "plain_1")
    (note,) = job.summary["not_compared"]
    assert_mentions(note, 1, "golden")
    assert (job.exit_status, job.summary["steps"], job.reason_codes) == (2, [0], {"steps_in_one_run"})
    assert job.verdict == "inconclusive" and "--steps 0" in job.stdout
    with h5py.File(job.result) as result:
        assert note in job.stdout and json.loads(result["summary"][()])["not_compared"] == [note]
    named = run_job(tmp_path, "compare", tmp_path / "run", DATA / "plain_1", "--steps", "0-11", "--exit-zero")
    assert (named.exit_status, named.verdict) == (2, "inconclusive") and "selected_steps_missing" in named.reason_codes
    assert_mentions(named.not_compared, "1-11", "--steps")
    chosen = run_job(tmp_path, "compare", tmp_path / "run", DATA / "plain_1", "--steps", 0)
    assert chosen.exit_status == 0 and chosen.summary["left_out"][0] in chosen.summary["headline"]
    assert_mentions(chosen.summary["left_out"][0], 1, "--steps")


def test_trailing_empty_step(tmp_path):
    for directory in list_rank_directories(link_run("plain_ddp", tmp_path / "run"), step=1):
        stop_rank(directory, 0)
    self_comparison = run_job_with_and_without_mpi(tmp_path, "compare", tmp_path / "run", tmp_path / "run")
    assert (self_comparison.verdict, self_comparison.summary["steps"]) == ("same", [0])
    assert_mentions(self_comparison.not_compared, "step 1")
    against_complete = run_job(tmp_path, "compare", tmp_path / "run", DATA / "plain_1")
    assert (against_complete.verdict, against_complete.stopped_ranks) == ("incomplete", {("target", 0), ("target", 1)})


def test_rank_that_is_absent_from_a_later_step_has_stopped(tmp_path):
    shutil.rmtree(link_run("plain_ddp", tmp_path / "run") / "step1/rank1")
    job = run_job(tmp_path, "compare", tmp_path / "run", DATA / "plain_1")
    assert (job.verdict, job.stopped_ranks) == ("incomplete", {("target", 1)})


def keep_ranks(run, kept):
    for rank, directory in enumerate(list_rank_directories(run)):
        if rank not in kept:
            shutil.rmtree(directory)
    return run


SUBSETS = [("gpt_tp2_pp2", "gpt_1", kept) for kept in ([0], [3], [0, 1], [2, 3], [0, 2], [1, 2], [0, 1, 3])]
SUBSETS += [("gpt_pp4", "gpt_1", kept) for kept in ([0, 1, 2], [3], [0, 2, 3], [0, 1, 3], [1], [1, 2], [1, 3])]
SUBSETS += [
    ("gpt_tp2_pp2_dp2", "gpt_1", [2, 3, 6, 7]),
    ("gpt_pp2_uneven", "gpt_tp2", [1]),
    ("gpt_dp2", "gpt_1", [1]),
    ("gpt8_pp2_vpp2", "gpt8_1", [1]),
    ("stack_pp2", "stack_1", [1]),
    ("llama_cp2", "llama_1", [0]),
]


@pytest.mark.parametrize("name, golden, kept", SUBSETS)
def test_subset_of_ranks_raises_no_alarm(tmp_path, name, golden, kept):
    run = keep_ranks(link_run(name, tmp_path / "run"), kept)
    selected = run_job(tmp_path, "compare", DATA / name, DATA / golden, "--ranks", ",".join(map(str, kept)))
    assert "--ranks" in selected.not_compared
    # Without the other shards, the coverage of the selected ranks is too low.
    lacks_shards = (name, kept) in [("gpt_tp2_pp2", ranks) for ranks in ([0], [3], [0, 2], [1, 2], [0, 1, 3])] + [
        ("llama_cp2", [0])
    ]
    assert selected.verdict == ("inconclusive" if lacks_shards else "same"), selected.stdout + selected.stderr
    for arguments, verdict in (
        (["compare", run, DATA / golden], "inconclusive"),
        (["compare", DATA / golden, run], "inconclusive"),
        (["compare", run, DATA / name], "inconclusive"),
        (["compare", run, run], "same"),
        (["merge", run], "same"),
    ):
        job = run_job(tmp_path, *arguments)
        assert job.verdict == verdict and job.not_compared, job.stdout + job.stderr
        assert ("ranks_missing" in job.reason_codes) == (verdict == "inconclusive")
    # The highest stage that the dump mentions is assumed to be the last one.
    assert job.summary["target"]["layout"] == selected.summary["target"]["layout"] or kept == [1]


@pytest.mark.parametrize("golden", ["gpt_1", "gpt_tp2_pp2"])
def test_layers_after_a_missing_stage_keep_their_global_numbers(tmp_path, golden):
    run = keep_ranks(link_run("fault_gelu_tanh", tmp_path / "run"), [2, 3])
    job = run_job_with_and_without_mpi(tmp_path, "compare", run, DATA / golden)
    assert_mentions(job.not_compared, "0-1", "target")
    assert job.summary["first_divergence"]["module"] == "decoder.layers.2.mlp"
    selected = run_job(tmp_path, "compare", DATA / "fault_gelu_tanh", DATA / golden, "--ranks", "2-3")
    assert selected.summary["first_divergence"] == job.summary["first_divergence"]


def test_stage_between_missing_ones_is_numbered_by_its_weights(tmp_path):
    assert run_job(tmp_path, "compare", DATA / "gpt_pp4", DATA / "gpt_1", "--ranks", 2).verdict == "same"
    faulty = run_job(tmp_path, "compare", DATA / "gpt_pp4", DATA / "fault_gelu_tanh", "--ranks", 2)
    assert faulty.summary["first_divergence"]["module"] == "decoder.layers.2.mlp"
    other_model = run_job(tmp_path, "compare", DATA / "gpt_pp4", DATA / "tiny_1", "--ranks", 2)
    assert other_model.exit_status == 2
    assert_mentions(other_model.not_compared, "layer numbers", "rank 2")


def test_rank_or_step_directory_is_accepted_as_run(tmp_path):
    healthy, faulty = DATA / "gpt_tp2_pp2/step0", DATA / "fault_norm_eps/step0"
    for golden in (healthy / "rank0", healthy, DATA / "gpt_1", list_rank_directories(DATA / "gpt_1")[0]):
        verdict = "same" if golden == healthy / "rank0" else "inconclusive"
        assert run_job(tmp_path, "compare", healthy / "rank0", golden).verdict == verdict, golden
        first = run_job(tmp_path, "compare", faulty / "rank0", golden).summary["first_divergence"]
        assert first["module"] == "decoder.layers.1.pre_mlp_layernorm", golden
    assert run_job_with_and_without_mpi(tmp_path, "merge", DATA / "fault_nan/step0/rank3").verdict == "diverged"


def test_rank_that_skips_a_collective_is_named(tmp_path):
    directory = link_run("gpt_tp2", tmp_path / "run") / "step0/rank1"
    name = "Distributed.all_reduce.3.forward"
    edit_json(directory / "dump.json", lambda dump: dump["data"].pop(name))
    edit_json(directory / "construct.json", lambda parents: parents.pop(name))
    first = run_job_with_and_without_mpi(tmp_path, "merge", tmp_path / "run").summary["first_divergence"]
    assert (first["node"], first["kind"], first["ranks"]) == (name, "structure", [1])


def test_filtered_use_of_tied_weight_is_inconclusive(tmp_path):
    def remove_output_layer(dump):
        dump["data"] = {name: entry for name, entry in dump["data"].items() if "output_layer" not in name}

    for directory in list_rank_directories(link_run("gpt_tp2_pp2", tmp_path / "run")):
        edit_json(directory / "dump.json", remove_output_layer)
    job = run_job(tmp_path, "compare", tmp_path / "run", DATA / "gpt_1")
    assert job.verdict == "inconclusive" and "values_in_one_run" in job.reason_codes


@pytest.mark.parametrize("kept", [[0, 1, 2], [0, 2, 3], [0, 2]])
def test_first_fault_stays_first_when_collectives_lack_a_member(tmp_path, kept):
    run = keep_ranks(link_run("fault_norm_eps", tmp_path / "run"), kept)
    first = run_job(tmp_path, "compare", run, DATA / "gpt_tp2_pp2").summary["first_divergence"]
    assert (first["module"], first["micro_step"]) == ("decoder.layers.1.pre_mlp_layernorm", 0)


@pytest.mark.parametrize("missing_files", [["stack.json"], ["construct.json"], ["stack.json", "construct.json"]])
def test_run_without_stacks_or_parents(tmp_path, missing_files):
    for name in ("gpt_tp2_pp2", "fault_no_allreduce"):
        for directory in list_rank_directories(link_run(name, tmp_path / name)):
            for file in missing_files:
                (directory / file).unlink()
    healthy = run_job(tmp_path, "compare", tmp_path / "gpt_tp2_pp2", DATA / "gpt_1")
    assert healthy.verdict == "same", healthy.stdout + healthy.stderr
    faulty = run_job(tmp_path, "compare", tmp_path / "fault_no_allreduce", DATA / "gpt_1")
    assert faulty.summary["first_divergence"]["module"] == "decoder.layers.2.mlp.linear_fc2"


@pytest.mark.parametrize("flushed_count", [0, 60, 300])
def test_parents_from_an_older_flush(tmp_path, flushed_count):
    directory = link_run("gpt_tp2_pp2", tmp_path / "run") / "step0/rank2"
    stop_rank(directory, flushed_count)
    parents = (directory / "construct.json").read_text()
    stop_rank(directory, 400)
    replace_file(directory / "construct.json", parents)
    job = run_job(tmp_path, "compare", tmp_path / "run", DATA / "gpt_1")
    assert (job.verdict, job.stopped_ranks) == ("incomplete", {("target", 2)}), job.stdout + job.stderr


def test_unrelated_files_symlinks_and_moved_directory_do_not_change_result(tmp_path):
    run = link_run("stack_tp2", tmp_path / "moved \u00e9\u6a21\u578b")
    (run / "step0/rank1").rename(tmp_path / "elsewhere")
    (run / "step0/rank1").symlink_to(tmp_path / "elsewhere")
    for stray in (".DS_Store", "step7", "step0/rank99999999999", "step0/rank0/debug.json", "step0/dump_error_info.log"):
        (run / stray).write_text("stray")
    for stray in ("step0.bak", "step0/rank0_old", "logs"):
        (run / stray).mkdir()
    (tmp_path / "link").symlink_to(run)
    job = run_job_with_and_without_mpi(tmp_path, "compare", f"{tmp_path}/link/", DATA / "stack_1")
    intact = run_job(tmp_path, "compare", DATA / "stack_tp2", DATA / "stack_1")
    assert (job.verdict, job.not_compared, job.summary["nodes"]) == ("same", "", intact.summary["nodes"])


@pytest.mark.parametrize("file", ["dump.json", "construct.json", "stack.json"])
def test_truncated_or_empty_file_is_an_error_with_its_offset(tmp_path, file):
    path = link_run("stack_tp2", tmp_path / "run") / "step0/rank1" / file
    text, rng = path.read_bytes(), random.Random(file)
    after_a_brace = text.rfind(b"}", 0, -5) + 1
    for size in (0, 1, after_a_brace, rng.randrange(len(text) - 2), len(text.rstrip()) - 1):
        replace_file(path, text[:size])
        job = (run_job_with_and_without_mpi if (file, size) == ("dump.json", 1) else run_job)(
            tmp_path, "merge", tmp_path / "run"
        )
        assert_rejected(job, path, f"byte {size}")
        assert not job.result.exists()


CORRUPTIONS = [
    lambda directory: replace_file(directory / "dump.json", (directory / "dump.json").read_text()[:5000]),
    lambda directory: replace_file(directory / "construct.json", '{"a": "b", "b": "a"}'),
    lambda directory: shutil.rmtree(directory) or directory.symlink_to("nowhere"),
]


@pytest.mark.parametrize(
    "target, golden, ranks",
    [
        ("gpt_tp2_pp2", "gpt_1", [0, 1]),
        ("gpt_tp2_pp2", "gpt_1", [2, 3]),
        ("gpt_tp2_pp2", "gpt_tp2_pp2", [3]),
        ("gpt_pp4", "gpt_pp4", [0]),
        ("gpt_dp2", "gpt_dp2", [0]),
        ("llama_cp2", "llama_cp2", [1]),
    ],
)
def test_corrupt_ranks_are_ignored_if_not_selected(tmp_path, target, golden, ranks):
    runs = [link_run(target, tmp_path / "target"), link_run(golden, tmp_path / "golden")]
    arguments = ["compare", *runs, "--ranks", ",".join(map(str, ranks))]
    intact = run_job(tmp_path, *arguments)
    for run in runs[: 1 + (target == golden)]:
        for rank, directory in enumerate(list_rank_directories(run)):
            if rank not in ranks:
                CORRUPTIONS[rank % len(CORRUPTIONS)](directory)
    job = (run_job_with_and_without_mpi if ranks == [3] else run_job)(tmp_path, *arguments)
    assert job.verdict == intact.verdict, job.stdout + job.stderr
    assert job.summary["target"]["layout"] == intact.summary["target"]["layout"]
    assert job.summary["nodes"]["pass"] == intact.summary["nodes"]["pass"] > 0
    assert f"{tmp_path}/" in run_job(tmp_path, "compare", *runs).stderr


def test_broken_golden_rank_is_needed_in_another_layout(tmp_path):
    CORRUPTIONS[0](link_run("gpt_tp2", tmp_path / "run") / "step0/rank1")
    job = run_job(tmp_path, "compare", DATA / "gpt_dp2", tmp_path / "run", "--ranks", "0")
    assert_rejected(job, "rank1/dump.json", "byte 5000")


def test_empty_comparison_is_an_error(tmp_path):
    (tmp_path / "nothing").mkdir()
    stop_rank(list_rank_directories(link_run("stack_1", tmp_path / "empty"))[0], 0)
    (link_run("stack_1", tmp_path / "later") / "step0").rename(tmp_path / "later/step5")
    first, last = (keep_ranks(link_run("stack_pp2", tmp_path / f"stage{rank}"), [rank]) for rank in (0, 1))
    for target, golden, expected_values in [
        (tmp_path / "nothing", DATA / "stack_1", [tmp_path / "nothing"]),
        (tmp_path / "absent", DATA / "stack_1", [tmp_path / "absent"]),
        (tmp_path / "later", DATA / "stack_1", [tmp_path / "later", 5]),
        (first, last, []),
        (tmp_path / "empty", tmp_path / "empty", []),
    ]:
        assert_rejected(run_job(tmp_path, "compare", target, golden, "--exit-zero"), "rankdiff:", *expected_values)
    assert run_job_with_and_without_mpi(tmp_path, "merge", tmp_path / "empty").exit_status == 2


@pytest.mark.parametrize(
    "last",
    [
        "SelfAttention.forward.1",
        "TransformerBlock.forward.1",
        "linear_fc1.ColumnParallelLinear.forward.1",
    ],
)
def test_dump_json_alone_that_ends_inside_a_later_pass_is_no_divergence(tmp_path, last):
    run = link_run("gpt_tp2_pp2", tmp_path / "run")

    def truncate_entries(dump):
        names = list(dump["data"])
        for name in names[next(i for i, item in enumerate(names) if item.endswith(last)) + 1 :]:
            del dump["data"][name]

    for directory in list_rank_directories(run):
        for name in "construct.json", "stack.json":
            (directory / name).unlink()
    for directory in list_rank_directories(run)[2:]:
        edit_json(directory / "dump.json", truncate_entries)
    assert run_job(tmp_path, "compare", run, DATA / "gpt_1").verdict == "incomplete"
