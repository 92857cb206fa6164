"""The formats in which msprobe or another tool saves a dump, and malformed dumps."""

import json
import re
import resource

import h5py
import pytest

from damaged_runs import (
    DATA,
    assert_mentions,
    assert_rejected,
    edit_json,
    edit_records,
    edit_text,
    is_sanitized,
    link_run,
    list_rank_directories,
    replace_file,
    run_job,
    run_job_with_and_without_mpi,
    run_rankdiff,
)

FAULT = "blocks.2.norm"


def make_tensor_record(value=1.5, **fields):
    return {
        "type": "torch.Tensor",
        "dtype": "torch.float32",
        "shape": [4, 8],
        "Max": value,
        "Min": -value,
        "Mean": value / 8,
        "Norm": value * 3,
        **fields,
    }


def write_run(directory, entries, parents=None, rank="rank0", **header):
    """`entries` and `parents` are objects, or their text."""

    def to_text(content):
        return content if isinstance(content, str) else json.dumps(content, indent=1)

    files = directory / "step0" / rank
    files.mkdir(parents=True, exist_ok=True)
    start = json.dumps({"task": "statistics", "level": "L0", **header})[:-1]
    (files / "dump.json").write_text(f'{start}, "data": {to_text(entries)}}}')
    (files / "construct.json").write_text(to_text(parents or {}))
    return directory


def make_call_entry(output, name="Module.fc.Linear.forward.0", **sections):
    return {name: {"input_args": [make_tensor_record(0.5)], **sections, "output": [output]}}


def compare_calls(directory, target, golden):
    return run_job(directory, "compare", write_run(directory / "a", target), write_run(directory / "b", golden))


def read_slot_statuses(job):
    with h5py.File(job.result) as result:
        strings, statuses = result["strings"].asstr()[:], result["names/status"].asstr()[:]
        return {strings[name]: statuses[status] for name, status in zip(result["slots/name"], result["slots/status"])}


def move_header_last(text):
    content = json.loads(text)
    return json.dumps({"data": content.pop("data"), **content} if "data" in content else content, indent=1)


JSON_FORMATTERS = {
    "four spaces": lambda text: re.sub(r"\n +", lambda blank: "\n" + blank[0][1:] * 4, text),
    "tabs": lambda text: re.sub(r"\n +", lambda blank: blank[0].replace(" ", "\t"), text),
    "no indentation": lambda text: re.sub(r"\n +", "\n", text),
    "misleading indentation": lambda text: re.sub(r"\n   +", "\n  ", text),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text + "\n\n",
    "compact": lambda text: json.dumps(json.loads(text), separators=(",", ":")),
    "header last": move_header_last,
}


@pytest.fixture(scope="module", name="large_result")
def fixture_large_result(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("large"), "compare", DATA / "gpt8_1", DATA / "gpt8_1")


def read_slot_columns(job):
    with h5py.File(job.result) as result:
        return {name: column[:].tobytes() for name, column in result["slots"].items()}


@pytest.mark.parametrize("formatter", JSON_FORMATTERS)
def test_json_formatting_does_not_change_chunked_parsing(tmp_path, large_result, formatter):
    run = edit_text(link_run("gpt8_1", tmp_path / "run"), "*.json", JSON_FORMATTERS[formatter])
    assert (list_rank_directories(run)[0] / "dump.json").stat().st_size > 2 * 384 * 1024
    job = (run_job_with_and_without_mpi if formatter == "CRLF" else run_job)(tmp_path, "compare", run, DATA / "gpt8_1")
    assert job.summary["nodes"] == large_result.summary["nodes"] and job.summary["target"]["level"] == "mix"
    assert read_slot_columns(job) == read_slot_columns(large_result)


def test_error_in_later_chunk_reports_its_offset(tmp_path):
    file = list_rank_directories(link_run("gpt8_1", tmp_path / "run"))[0] / "dump.json"
    text = file.read_text()
    offset = text.index('"Max": ', 1_000_000) + 7
    replace_file(file, text[:offset] + "oops" + text[offset:])
    message = run_job(tmp_path, "merge", tmp_path / "run").stderr
    assert abs(int(re.search(r"dump.json: near byte (\d+): 'oops", message)[1]) - offset) < 40


def convert_to_mindspore(run):
    def convert(record):
        if record["type"] == "torch.Tensor":
            record.update(type="mindspore.Tensor", dtype=record["dtype"][6:].capitalize(), layout={"alias_name": []})
            del record["requires_grad"]

    edit_records(run, convert)
    return edit_text(
        run,
        "*.json",
        lambda text: (
            text.replace('"Module.', '"Cell.')
            .replace(".Linear.", ".Dense.")
            .replace('"pytorch"', '"mindspore"')
            .replace('"Functional.', '"MintFunctional.')
        ),
    )


def convert_to_old_stacks(run):
    return edit_text(
        run,
        "stack.json",
        lambda text: json.dumps({name: frames for names, frames in json.loads(text).values() for name in names}),
    )


def convert_to_old_header(run):
    edit_text(run, "construct.json", lambda text: text.replace("null", '""'))
    return edit_text(run, "dump.json", lambda text: text.replace('"framework": "pytorch",', ""))


def make_directory_mover(name):
    def move(run):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        list_rank_directories(run)[0].rename(run / name)
        if name.startswith("pynative"):
            (run / "step0").rmdir()
        return run

    return move


def use_non_ascii_names(run):
    return edit_text(run, "*.json", lambda text: text.replace("blocks.0", "\\u6a21\u578b\\ud83d\\ude00.0"))


FORMS = {
    "MindSpore": convert_to_mindspore,
    "old stacks": convert_to_old_stacks,
    "old header and parents": convert_to_old_header,
    "rank": make_directory_mover("step0/rank"),
    "proc": make_directory_mover("step0/proc1"),
    "pynative": make_directory_mover("pynative/step0/rank0"),
    "non-ASCII names": use_non_ascii_names,
}


@pytest.mark.parametrize("form", FORMS)
def test_run_in_alternative_format(tmp_path, form):
    run = FORMS[form](link_run("stack_1", tmp_path / "run"))
    healthy = (run_job_with_and_without_mpi if form == "MindSpore" else run_job)(
        tmp_path, "compare", run, DATA / "stack_tp2"
    )
    reference = run_job(tmp_path, "compare", DATA / "stack_1", DATA / "stack_tp2")
    assert (healthy.verdict, healthy.summary["coverage"]) == ("same", reference.summary["coverage"])
    first = run_job(tmp_path, "compare", run, DATA / "fault_stack_renamed_eps").summary["first_divergence"]
    assert first["module"] == FAULT and re.fullmatch(r"/opt/train/plain_and_dump.py:\d+", first["source"])


@pytest.mark.parametrize("excluded", ["input_", "output", ".backward", "Module."])
def test_filtered_dump_is_neither_diverged_nor_incomplete(tmp_path, excluded):
    def apply_filter(dump):
        dump["data"] = {
            name: {key: value for key, value in entry.items() if not key.startswith(excluded)}
            for name, entry in dump["data"].items()
            if "." not in excluded or excluded not in name
        }

    for directory in list_rank_directories(link_run("gpt_tp2_pp2", tmp_path / "run")):
        edit_json(directory / "dump.json", apply_filter)
    run = tmp_path / "run"
    against_unfiltered = run_job(tmp_path, "compare", run, DATA / "gpt_1", "--tp", 2, 1, "--pp", 2, 1)
    assert (
        against_unfiltered.verdict in ("same", "inconclusive") and against_unfiltered.summary["nodes"]["warning"] == 0
    )
    assert against_unfiltered.verdict == "inconclusive" or excluded in ("input_", ".backward")
    assert run_job(tmp_path, "compare", run, run, "--tp", 2, "--pp", 2).verdict == "same"


def test_layers_directly_under_the_root(tmp_path):
    runs = [
        edit_text(link_run(name, tmp_path / name), "*.json", lambda text: text.replace("Module.blocks.", "Module."))
        for name in ("fault_stack_renamed_eps", "stack_pp2", "stack_1")
    ]
    assert run_job(tmp_path, "compare", runs[1], runs[2]).verdict == "same"
    assert run_job(tmp_path, "compare", runs[0], runs[2]).summary["first_divergence"]["module"] == "2.ln"


def test_ranks_are_ordered_by_number(tmp_path):
    for rank in range(12):
        entries = make_call_entry(
            make_tensor_record(), parameters={"weight": make_tensor_record(2.5 if rank == 10 else 2)}
        )
        write_run(tmp_path / "run", entries, rank=f"rank{rank}")
    job = run_job(tmp_path, "merge", tmp_path / "run", "--tp", 1, "--pp", 1)
    assert job.summary["first_divergence"]["ranks"] == [10]
    with h5py.File(job.result) as result:
        assert list(result["ranks/rank"]) == list(range(12))


def test_dump_json_path_selects_its_rank_directory(tmp_path):
    target, golden = (link_run("stack_tp2", tmp_path / name) / "step0/rank1" for name in "ab")
    directories = run_job(tmp_path, "compare", target, golden)
    files = run_job(tmp_path, "compare", "dump.json", golden / "dump.json", cwd=target)
    assert (files.verdict, files.summary["nodes"]) == ("same", directories.summary["nodes"])
    replace_file(target / "stack.json", "{}")
    for output in (target / "dump.json", target / "stack.json"):
        process = run_rankdiff("merge", target / "dump.json", "-o", output)
        assert process.returncode == 2 and str(output) in process.stderr
    assert_rejected(run_job(tmp_path, "merge", target / "stack.json"), target / "stack.json")


def test_ignored_proc_directories_are_listed(tmp_path):
    write_run(write_run(tmp_path / "run", make_call_entry(make_tensor_record())), {}, rank="proc77")
    assert_mentions(run_job(tmp_path, "merge", tmp_path / "run").not_compared, 1, "proc")


def make_scalar_record(value, kind=None):
    return {"type": kind or type(value).__name__, "value": value}


def make_checksum_record(value):
    return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4, 8], "md5": value}


UNKNOWN = dict.fromkeys(["Max", "Min", "Mean", "Norm"])
INFINITY, NAN = float("inf"), float("nan")


@pytest.mark.parametrize(
    "target, golden, status",
    [
        (make_tensor_record(**UNKNOWN), make_tensor_record(), "unjudged"),
        (make_tensor_record(Mean=None, Norm=None), make_tensor_record(), "pass"),
        (make_tensor_record(Mean=None, Norm=None), make_tensor_record(2), "error"),
        (
            {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4, 8], "tensor_stat_index": 3},
            make_tensor_record(),
            "unjudged",
        ),
        (make_tensor_record(Max="1.5", Mean="Tensor(shape=[])"), make_tensor_record(), "pass"),
        (
            make_tensor_record(dtype="torch.float16", Norm=INFINITY),
            make_tensor_record(dtype="torch.float16", Norm=INFINITY),
            "pass",
        ),
        (
            make_tensor_record(2e4, dtype="torch.float16", Norm=INFINITY),
            make_tensor_record(2e4, dtype="torch.float16", Norm=65504),
            "pass",
        ),
        (make_tensor_record(NAN), make_tensor_record(), "error"),
        (make_tensor_record(Max=INFINITY), make_tensor_record(), "error"),
        (make_tensor_record(1e-9), make_tensor_record(2e-9), "error"),
        (make_tensor_record(1e-9), make_tensor_record(1.0000001e-9), "pass"),
        (
            make_tensor_record(type="numpy.ndarray", dtype="float32"),
            make_tensor_record(type="mindspore.Tensor", dtype="Float32"),
            "pass",
        ),
        (make_tensor_record(dtype="BFloat16"), make_tensor_record(dtype="torch.bfloat16"), "pass"),
        (make_tensor_record(dtype="BFloat16"), make_tensor_record(), "error"),
        (make_scalar_record(1.5), make_tensor_record(shape=[], Min=1.5, Mean=1.5, Norm=1.5), "pass"),
        (make_checksum_record("0x00000000deadbeef"), make_checksum_record("0x00000000deadbeef"), "pass"),
        (make_checksum_record("0x10000000deadbeef"), make_checksum_record("0x00000000deadbeef"), "error"),
        (make_checksum_record(None), make_checksum_record(None), "unjudged"),
        (make_tensor_record(md5="0badf00d"), make_tensor_record(md5="0badf00e"), "error"),
    ],
)
def test_output_slot_status(tmp_path, target, golden, status):
    assert (
        read_slot_statuses(compare_calls(tmp_path, make_call_entry(target), make_call_entry(golden)))["output.0"]
        == status
    )


BIG = {"dtype": "torch.int64", "Min": 0, "Mean": None, "Norm": None}


@pytest.mark.parametrize(
    "target, golden, are_equal",
    [
        (make_scalar_record(2**53 + 1), make_scalar_record(2**53 + 1), True),
        (make_scalar_record(2**53 + 1), make_scalar_record(2**53), False),
        (make_scalar_record(2**80 + 1), make_scalar_record(2**80), False),
        (make_tensor_record(Max=2**60 + 1, **BIG), make_tensor_record(Max=2**60 + 1, **BIG), True),
        (make_tensor_record(Max=2**60 + 1, **BIG), make_tensor_record(Max=2**60, **BIG), False),
        (make_scalar_record(1e-8), make_scalar_record(1e-9), False),
        (make_scalar_record(-INFINITY), make_scalar_record(-INFINITY), True),
        (make_scalar_record(NAN), make_scalar_record(NAN), True),
        (make_scalar_record(4, "int64"), make_scalar_record(4), True),
        (make_scalar_record(1.5), make_tensor_record(), False),
        (make_scalar_record("..."), make_scalar_record("...", "ellipsis"), True),
        (make_scalar_record([None, 4, 1], "slice"), make_scalar_record([None, 5, 1], "slice"), False),
        (make_scalar_record([2, 8], "torch.Size"), make_scalar_record([2, 8], "torch.Size"), True),
        (make_scalar_record("Float32", "mindspore.dtype"), make_scalar_record("torch.float32", "torch.dtype"), True),
        ({"type": "torch.memory_format", "format": "a"}, {"type": "torch.memory_format", "format": "b"}, False),
    ],
)
def test_argument_equality(tmp_path, target, golden, are_equal):
    runs = (make_call_entry(make_tensor_record(), input_kwargs={"x": argument}) for argument in (target, golden))
    assert (read_slot_statuses(compare_calls(tmp_path, *runs))["input.x"] == "pass") == are_equal


def test_devices_and_groups_are_not_compared(tmp_path):
    def call(device, group):
        return make_call_entry(
            make_tensor_record(),
            input_kwargs={
                "device": {"type": "torch.device", **device},
                "group": {"type": "torch.ProcessGroup", **group},
            },
        )

    golden = call({"value": "cuda:0"}, {"group_ranks": [0], "group_id": "a"})
    for device in ({"value": "npu:0"}, {"value": 3}, {}):
        job = compare_calls(tmp_path, call(device, {}), golden)
        assert job.stdout.startswith("SAME: ") and read_slot_statuses(job)["input.device"] == "unjudged"


def test_slots_are_named_by_position(tmp_path):
    nested = make_tensor_record()
    for _ in range(400):
        nested = [nested]
    entries = make_call_entry(
        [make_tensor_record(), {"logits": make_tensor_record(), "type": make_tensor_record()}],
        parameters={"weight": make_tensor_record()},
        input_kwargs={
            "mask": make_tensor_record(),
            "none": None,
            "empty": [[], {}, make_tensor_record()],
            "deep": nested,
        },
    )
    entries["Module.fc.Linear.backward.0"] = {
        "input": [make_tensor_record()],
        "output": {"values": make_tensor_record()},
    }
    entries["Module.fc.Linear.parameters_grad"] = {"weight": [make_tensor_record()], "bias": [None]}
    assert set(read_slot_statuses(compare_calls(tmp_path, entries, entries))) == {
        "input.0",
        "input.mask",
        "input.empty.2",
        "input.deep" + ".0" * 400,
        "parameters.weight",
        "output.0.0",
        "output.0.1.logits",
        "output.0.1.type",
        "output.values",
        "parameters_grad.weight",
    }


@pytest.mark.parametrize("flag, verdict", [(0, "same"), (None, "same"), (1, "diverged")])
def test_nan_check(tmp_path, flag, verdict):
    record_without_statistics = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4, 8]}
    entries = {
        f"Torch.mul.{call}.forward": {
            "input_args": [record_without_statistics],
            "output": [record_without_statistics],
            "is_nan": flag if call else 0,
        }
        for call in range(3)
    }
    job = run_job(tmp_path, "merge", write_run(tmp_path / "run", entries, task="nan_check", level="L1"))
    assert job.verdict == verdict
    assert verdict == "same" or job.summary["first_divergence"]["node"] == "Torch.mul.1.forward"


def test_control_characters_are_escaped(tmp_path):
    name = "Module.a\x1b[2J\x07\x9b\r\x00\u202e\u2067.Linear.forward.0"
    job = compare_calls(
        tmp_path / "b\x1b\u202d",
        make_call_entry(make_tensor_record(), name),
        make_call_entry(make_tensor_record(9), name),
    )
    shown = run_rankdiff("show", job.result, "*Linear*").stdout
    refused = run_job(tmp_path, "merge", write_run(tmp_path / "c\x1b\u200f", {}, {name: name})).stderr
    for text in (job.stdout, shown, refused):
        assert "a\\x1b[2J\\x07\\x9b\\x0d\\x00\\u202e\\u2067" in text
    others = [run_rankdiff("show", job.result, *arguments) for arguments in ([], ["--json"], ["--drift"], ["a\u202e"])]
    for text in (job.stdout, shown, refused, *(process.stdout + process.stderr for process in others)):
        assert text and not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u200f\u202a-\u202e\u2066-\u2069]", text)


def make_module_name(index):
    return f"Module.m{index}.M.forward.0"


CALL = json.dumps(make_call_entry(make_tensor_record()))[1:-1]
GROUP = {"type": "torch.ProcessGroup", "group_ranks": [0, 2**40]}
# Each case has the entries, the parents, and the values that the error message must contain.
MALFORMED = {
    "parent cycle": (
        {},
        {make_module_name(i): make_module_name((i + 1) % 3) for i in range(3)},
        ["construct.json", "M.forward.0"],
    ),
    "deep call tree": (
        {},
        {make_module_name(i): make_module_name(i + 1) for i in range(5000)},
        ["construct.json", 1000],
    ),
    "duplicate entry": (f"{{{CALL}, {CALL}}}", {}, ["dump.json", "'Module.fc.Linear.forward.0'"]),
    "duplicate parent": ({}, '{"a": null, "a": null}', ["construct.json", "'a'"]),
    "duplicate section": ('{"a": {"output": [], "output": []}}', {}, ["dump.json", "'output'"]),
    "duplicate statistic": ("{" + CALL.replace('"Min"', '"Max"') + "}", {}, ["dump.json", "duplicate"]),
    "duplicate data": ('{}, "data": {}', {}, ["dump.json", "'data'"]),
    "data is a list": ([1], {}, ["dump.json", "byte"]),
    "parent is a number": ({}, {make_module_name(0): 7}, ["construct.json", "byte"]),
    "parents are a list": ({}, "[]", ["construct.json", "byte 0"]),
    "huge micro-step": ({}, {make_module_name(0): [None, 2**40]}, ["construct.json", make_module_name(0)]),
    "shape is a string": (make_call_entry(make_tensor_record(shape="4x8")), {}, ["dump.json", "byte"]),
    "statistic is a list": (make_call_entry(make_tensor_record(Max=[1])), {}, ["dump.json", "byte"]),
    "negative size": (make_call_entry(make_tensor_record(shape=[-4])), {}, ["dump.json", -4]),
    "too many elements": (make_call_entry(make_tensor_record(shape=[2**40, 2**40])), {}, ["dump.json", "2^50"]),
    "too many dimensions": (make_call_entry(make_tensor_record(shape=[1] * 65)), {}, ["dump.json", 64]),
    "huge rank": (make_call_entry(GROUP), {}, ["dump.json", 2**40]),
    "deep JSON": ('{"a": {"output": ' + "[" * 10**6 + "]" * 10**6 + "}}", {}, ["dump.json", 512]),
    "long name": (make_call_entry(make_tensor_record(), "x" * 5000), {}, ["dump.json", 4096]),
    "huge counter": (
        make_call_entry(make_tensor_record(), "Torch.add.99999999999.forward"),
        {},
        [99999999999, 268435454],
    ),
    "trailing text": ("{}}{", {}, ["dump.json", "byte"]),
}


def limit_time_and_memory():
    resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
    if not is_sanitized():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))


@pytest.mark.parametrize("entries, parents, expected_values", MALFORMED.values(), ids=MALFORMED)
def test_malformed_dump_error_names_file_and_value(tmp_path, entries, parents, expected_values):
    run = write_run(tmp_path / "run", entries, parents)
    job = run_job(tmp_path, "merge", run, preexec_fn=limit_time_and_memory)
    assert_rejected(job, f"{run}/step0/rank0", *expected_values)
    assert not job.result.exists()


def test_one_malformed_rank_ends_all_processes_with_one_message(tmp_path):
    run = link_run("stack_tp2", tmp_path / "run")
    edit_json(
        run / "step0/rank1/construct.json", lambda parents: parents.update({make_module_name(0): make_module_name(0)})
    )
    job = run_job_with_and_without_mpi(tmp_path, "compare", run, DATA / "stack_1")
    assert job.exit_status == 2 and "rank1/construct.json" in job.stderr


@pytest.mark.parametrize("rank, expected_value", [("rank1048576", 1048575), ("rank00", "rank0")])
def test_invalid_rank_directories_are_rejected(tmp_path, rank, expected_value):
    run = write_run(
        write_run(tmp_path / "run", make_call_entry(make_tensor_record())),
        make_call_entry(make_tensor_record()),
        rank=rank,
    )
    assert_rejected(run_job(tmp_path, "merge", run, preexec_fn=limit_time_and_memory), rank, expected_value)


def test_huge_group_is_rejected(tmp_path):
    group = {"type": "torch.ProcessGroup", "group_ranks": list(range(100_000))}
    entries = {
        "Distributed.all_reduce.0.forward": {
            "input_args": [make_tensor_record(), group],
            "output": [make_tensor_record()],
        }
    }
    job = run_job(tmp_path, "merge", write_run(tmp_path / "run", entries, level="L1"), preexec_fn=limit_time_and_memory)
    assert_rejected(job, "tp 100000", 4096)
