"""Tests the files that `cmake --install` installs, from another working directory."""

import json
import os
import platform
import re
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ["RANKDIFF"]).parent
DATA = Path(os.environ["RANKDIFF_TEST_DATA"])
FAULTY_PAIR = [DATA / "fault_no_allreduce", DATA / "gpt_1"]
DEBIAN_GCC_VERSION = 12


def run_command(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prefix")
    run_command("cmake", "--install", BUILD, "--prefix", directory)
    return directory


@pytest.fixture(scope="module")
def help_texts(prefix):
    """Each command's --help, which Boost formats independently of the man page and the completion."""
    program = prefix / "bin/rankdiff"
    listing = run_command(program, "--help").split("Commands:\n")[1].split("\n\n")[0]
    names = [line.split()[0] for line in listing.splitlines()]
    assert {"compare", "merge", "show"} <= set(names)
    return {name: run_command(program, name, "--help") for name in names}


def parse_long_options(help_text):
    return set(re.findall(r"^  (?:-\w \[ )?(--[\w-]+)", help_text, re.MULTILINE))


def get_completions(prefix, *words):
    script = 'source "$0"; COMP_WORDS=(rankdiff "$@"); COMP_CWORD=$#; _rankdiff; echo "${COMPREPLY[@]}"'
    return set(run_command("bash", "-c", script, prefix / "share/bash-completion/completions/rankdiff", *words).split())


def test_installed_program_finds_the_fault(prefix, tmp_path):
    config = prefix / "share/rankdiff/configs/default.json"
    text = run_command(
        prefix / "bin/rankdiff", "compare", *FAULTY_PAIR, "--config", config, "--exit-zero", cwd=tmp_path
    )
    assert "decoder.layers.2.mlp.linear_fc2" in text
    assert (tmp_path / "result.h5").exists()


@pytest.fixture(scope="module")
def portable_program(prefix):
    if "RANKDIFF_STATIC_RUNTIME:BOOL=ON" not in (BUILD / "CMakeCache.txt").read_text():
        pytest.skip("the build links libstdc++ dynamically")
    return prefix / "bin/rankdiff"


def test_installed_program_does_not_require_the_compilers_libraries(portable_program):
    headers = run_command("objdump", "--private-headers", portable_program)
    assert not re.search(r"NEEDED +lib(stdc\+\+|atomic)", headers)
    assert all(int(major) <= DEBIAN_GCC_VERSION for major in re.findall(r"\bGCC_(\d+)", headers))
    for search_path in re.findall(r"R(?:UN)?PATH +(\S+)", headers):
        assert not [entry for entry in search_path.split(":") if Path(entry, "libstdc++.so.6").exists()]


@pytest.mark.parametrize(
    "options, expected",
    [(["--layer-mapping", "malformed.yaml"], "malformed.yaml"), (["--no-such-option"], "--no-such-option")],
    ids=["yaml-cpp", "Boost"],
)
def test_exceptions_from_shared_libraries_are_caught_with_the_system_runtime(
    portable_program, tmp_path, options, expected
):
    (tmp_path / "malformed.yaml").write_text("Block: [a, }")
    # LD_LIBRARY_PATH takes precedence over a newer libstdc++ that ld.so.conf lists.
    environment = os.environ | {"LD_LIBRARY_PATH": f"/usr/lib/{platform.machine()}-linux-gnu"}
    command = [portable_program, "compare", *FAULTY_PAIR, *options]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert process.returncode == 2 and expected in process.stderr


def test_installed_python_modules_match_the_source(prefix):
    python_directory = Path(__file__).parents[2] / "src/python"
    for source in python_directory.rglob("*.py"):
        installed = prefix / "lib/python3/dist-packages" / source.relative_to(python_directory)
        assert installed.read_text() == source.read_text()


def test_man_page_has_every_option_and_example(prefix, help_texts):
    rendered = run_command("mandoc", "-Werror", "-Tascii", "-Owidth=400", prefix / "share/man/man1/rankdiff.1")
    sections = re.split(r"^   rankdiff (\w+).*$", re.sub(".\b", "", rendered), flags=re.MULTILINE)
    by_command = dict(zip(sections[1::2], sections[2::2]))
    assert by_command.keys() == help_texts.keys()
    for name, text in help_texts.items():
        examples = {line.strip() for line in text.split("Examples:\n")[1].splitlines()}
        for expected in parse_long_options(text) - {"--help"} | examples:
            assert expected in by_command[name]


def test_completion_offers_every_command_and_option(prefix, help_texts):
    assert get_completions(prefix, "") >= help_texts.keys()
    assert get_completions(prefix, "comp") == {"compare"}
    for name, text in help_texts.items():
        assert get_completions(prefix, name, "--") == parse_long_options(text)
    assert get_completions(prefix, "compare", "a", "b", "--exit") == {"--exit-zero"}


def test_completion_leaves_paths_to_bash(prefix):
    assert get_completions(prefix, "compare", "") == set()


@pytest.mark.parametrize("plugins, launcher", [("none pmix", "srun --mpi=pmix --ntasks 2"), ("none", "mpirun -np 2")])
def test_batch_script_selects_a_launcher_and_succeeds_on_a_divergence(prefix, tmp_path, plugins, launcher):
    launcher_stub = f"""#!/bin/bash
        [[ $1 != --mpi=list ]] || exec echo {plugins}
        echo "${{0##*/}} $*" >launched
        until [[ $1 == rankdiff ]]; do shift; done
        exec "$@"
    """
    for name in ("srun", "mpirun"):
        (tmp_path / name).write_text(launcher_stub)
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{prefix}/bin:{os.environ['PATH']}", "SLURM_NTASKS": "2"}
    del environment["RANKDIFF"]
    run_command(
        prefix / "share/rankdiff/rankdiff.sbatch",
        "compare",
        *FAULTY_PAIR,
        "--summary",
        "a b.json",
        cwd=tmp_path,
        env=environment,
    )
    assert (tmp_path / "launched").read_text().startswith(launcher)
    assert json.loads((tmp_path / "a b.json").read_text())["verdict"] == "diverged"
