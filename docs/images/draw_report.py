"""Saves the top of a run's report as a picture: python docs/images/draw_report.py RUN"""

import io
import re
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

from hpctune.analysis.job import JobSummary
from hpctune.store.run_folder.reader import open_run
from hpctune.views.report.power_history import power_history
from hpctune.views.report.terminal import draw_report
from hpctune.views.tariff import Tariff

SECTIONS = 5  # the verdict, the title, the first screen, the call tree and the power

screen = Console(file=io.StringIO(), record=True, force_terminal=True, color_system="truecolor", width=80)
run = open_run(sys.argv[1])
job = JobSummary(run.records())
draw_report(screen, run, job, power_history(run, job), Tariff())
top = "\n\n".join(screen.export_text(styles=True).split("\n\n")[:SECTIONS])
screen.print(Text.from_ansi(top), no_wrap=True)
picture = screen.export_svg(title=f"hpctune report {Path(sys.argv[1]).name}")
# The viewer's own monospace font will do, so the picture fetches none.
Path(__file__).with_name("report.svg").write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))
