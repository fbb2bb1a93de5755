"""Fills the page's template. Everything is inline: the page fetches nothing."""

from importlib.resources import files

import jinja2
from plotly.offline import get_plotlyjs

from hpctune import __version__
from hpctune.analysis.job import JobSummary
from hpctune.store.run_folder.reader import Run
from hpctune.views import units
from hpctune.views.drawing import shortened
from hpctune.views.report import headline, heat_map, listings
from hpctune.views.report.power_history import PowerHistory
from hpctune.views.report.web import figures
from hpctune.views.tariff import Tariff

MAX_HEAT_MAP_COLUMNS = 64
MAX_NAME_LENGTH = 70


def web_page(run: Run, job: JobSummary, history: PowerHistory | None, tariff: Tariff) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["shortened"] = lambda name: shortened(name, MAX_NAME_LENGTH)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    drawn = {"timeline": history and figures.timeline(run, job, history), "flame": figures.flame_graph(job)}
    maps = heat_map.heat_maps(job, MAX_HEAT_MAP_COLUMNS)
    return template.render(
        version=__version__,
        verdict=headline.verdict(job),
        title=headline.title(job),
        subtitle=headline.subtitle(job),
        warning=headline.SIMULATED_WARNING if job.simulated else "",
        answers=headline.first_screen(job, tariff, run.replaced_runs),
        history=history,
        flame_title=units.marked(f"Flame graph, by {'energy' if job.energy_j else 'time'}", job.simulated),
        coverage=job.coverage if job.energy_j else "",
        tree=listings.tree(job),
        breakdowns=listings.breakdowns(job),
        maps_title=units.marked("Settings tried", job.simulated),
        maps=maps,
        legend=heat_map.legend(maps),
        figures={name: figure for name, figure in drawn.items() if figure},
        plotly=get_plotlyjs(),
    )
