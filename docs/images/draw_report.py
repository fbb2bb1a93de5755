"""Saves the top of a run's report as a picture: python docs/images/draw_report.py RUN"""

import io
import re
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

from hpctune.views.report.terminal import print_report

SECTIONS = 5  # the verdict, the title, the first screen, the call tree and the power

screen = Console(file=io.StringIO(), record=True, force_terminal=True, color_system="truecolor", width=80)
print_report(sys.argv[1], screen)
top = "\n\n".join(screen.export_text(styles=True).split("\n\n")[:SECTIONS])
screen.print(Text.from_ansi(top), no_wrap=True)
picture = screen.export_svg(title=f"hpctune report {Path(sys.argv[1]).name}")
# The viewer's own monospace font will do, so the picture fetches none.
Path(__file__).with_name("report.svg").write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))
