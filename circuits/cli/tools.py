"""`circuits dashboard` and `circuits cache`."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from circuits.cli import flags
from circuits.cli.common import Command
from circuits.cli.flags import Flag, Flags, switch
from circuits.core.files import clear_drafts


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


DASHBOARD = Command(
    dashboard,
    Flags(
        Flag("--port", type=int, help="default: 8501"),
        Flag("--address", help="default: 127.0.0.1, so only this machine can reach it"),
        flags.DEVICE.but(help="the device that pages start with"),
    ),
    passes_on="Other options go to Streamlit, such as --server.headless true.",
)
CACHE = Command(cache, Flags(switch("--clear", "keeps the toy, verdicts and notes")))
