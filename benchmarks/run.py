"""Run the benchmarks, and print the table of docs/performance.md. Requires Linux or macOS."""

import argparse
import os
import platform
from importlib import import_module
from importlib.metadata import version

from measuring import print_table

BENCHMARKS = (
    "explorer",
    "own_code",
    "child_processes",
    "against_simloop",
    "verdicts",
    "solutions",
    "against_nbgrader",
    "class_memory",
    "middleware",
    "retry_overhead",
    "storm",
    "browser",
)


def format_load_average() -> str:
    return f"{os.getloadavg()[0]:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"benchmarks to run (default: all): {', '.join(BENCHMARKS)}",
    )
    parser.add_argument(
        "--nbgrader",
        metavar="PROGRAM",
        help="path of the nbgrader program, in a separate environment",
    )
    parser.add_argument(
        "--simloop",
        metavar="PYTHON",
        help="path of a Python interpreter that has simloop installed",
    )
    parser.add_argument(
        "--idempotency-header",
        metavar="DIRECTORY",
        help="directory into which asgi-idempotency-header is installed",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark: {', '.join(sorted(unknown))}")
    if arguments.nbgrader:
        os.environ["NBGRADER"] = arguments.nbgrader
    if arguments.simloop:
        os.environ["SIMLOOP"] = arguments.simloop
    if arguments.idempotency_header:
        os.environ["IDEMPOTENCY_HEADER"] = arguments.idempotency_header

    libraries = ", ".join(f"{name} {version(name)}" for name in ("httpx", "redis", "fakeredis"))
    print(f"{platform.system()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(f"{libraries}. Load average at the start: {format_load_average()}\n")
    names = arguments.names or BENCHMARKS
    print_table(row for name in names for row in import_module(name).run_benchmark())


if __name__ == "__main__":
    main()
