"""`hpctune demo`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from hpctune.cli.options import Json


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the results go.")] = Path("hpctune-demo"),
    seconds: Annotated[float, Option(min=1, max=3600, metavar="N", help="How long the program runs.")] = 55,
    gpu: Annotated[bool, Option("--gpu", help="Tune a training loop on simulated GPUs.")] = False,
    as_json: Json = False,
) -> None:
    """Watch hpctune tune an example program on a simulated node.

    It shows the report and the phases after about a minute, and needs no root, compiler, MPI or Slurm.
    Every figure is simulated.
    """
    from hpctune.views.demo import show_demo

    show_demo(out, seconds, as_json, gpu)
