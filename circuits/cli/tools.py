"""`circuits dashboard` and `circuits cache`."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from circuits.cli import common
from circuits.core.files import clear_drafts


def register(commands: common.Commands) -> None:
    parser = commands.add_parser(
        "dashboard",
        help=dashboard.__doc__,
        epilog="Other options go to Streamlit, such as --server.headless true.",
        allow_abbrev=False,
    )
    parser.set_defaults(run=dashboard, passed_on=[])
    parser.add_argument("--port", type=int, help="default: 8501")
    parser.add_argument("--address", help="default: 127.0.0.1, so only this machine can reach it")
    parser.add_argument("--device", help="the device that pages start with")
    parser = commands.add_parser("cache", help=cache.__doc__, allow_abbrev=False)
    parser.set_defaults(run=cache)
    parser.add_argument("--clear", action="store_true", help="keeps the toy, verdicts and notes")


def dashboard(args: argparse.Namespace) -> None:
    """Open the dashboard."""
    package = Path(__file__).parents[1]
    folder = package / "_app" if (package / "_app").is_dir() else package.parent  # wheel, or clone
    command = ["streamlit", "run", str(folder / "app.py"), *args.passed_on]
    for name in ("port", "address"):
        if getattr(args, name) is not None:
            command += [f"--server.{name}", str(getattr(args, name))]
    if args.device:
        os.environ["CIRCUITS_DEVICE"] = args.device
    sys.argv = command  # in this process, since Windows cannot replace one by another
    runpy.run_module("streamlit", run_name="__main__")


def cache(args: argparse.Namespace) -> None:
    """Show the cache of scores and sweeps, or clear it."""
    from circuits.core import cache

    if args.clear:
        clear_drafts(cache.results_folder(), ".")
        print(f"Removed {cache.clear()} results.")
    sizes = [entry.stat().st_size for entry in cache.entries()]
    used = f"{sum(sizes) / 1e6:,.1f} of {cache.size_limit() / 1e6:,.0f} MB"
    print(f"{cache.results_folder()}: {len(sizes)} results, {used}")
