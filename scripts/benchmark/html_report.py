"""Times `export --html` relative to the comparison that produced the result."""

from .inputs import get_size_mb
from .runner import Runner


def benchmark_micro_batches(bench: Runner) -> None:
    """export --html of 16 and 512 small micro-batches, relative to their comparison"""
    for count in 16, 512:
        runs = [bench.inputs.generate("run", layers=2, micro_batches=count, tp=tp) for tp in (2, 1)]
        with bench.run_case(f"{count} micro-batches", *runs):
            bench.run(bench.make_job_command(runs))
            result, page = (
                bench.result.replace(bench.output_directory.with_name("kept.h5")),
                bench.output_directory / "report.html",
            )
            compared, exported = bench.measure_interleaved(
                {
                    "compare": bench.make_job_command(runs),
                    "export --html": bench.make_command("export", result, "--html", page),
                }
            )
            bench.report_metric("time against the comparison", exported.seconds / compared.seconds, "x", at_most=2)
            bench.report_metric("size", get_size_mb(page), "MB")
