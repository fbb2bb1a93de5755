"""The report's tables as plain text cells, which the terminal and the web page both draw."""

from hpctune.analysis.job import JobSummary, call_tree, virtual_percentages
from hpctune.analysis.job.nodes import NodeUse, outliers
from hpctune.analysis.job.region_names import region_names
from hpctune.model.settings import CallPath
from hpctune.model.text import plain
from hpctune.regions.stacks import WAIT
from hpctune.views import units, words
from hpctune.views.layout import Listing

MAX_ROWS = 12
MAX_TREE_LINES = 40
MAX_CHAIN_LENGTH = 54  # what 80 columns leave for names


def names_of_regions(job: JobSummary) -> dict[CallPath, str]:
    paths = [region.path for region in job.regions]
    return dict(zip(paths, map(plain, region_names(job, paths)), strict=True))


def breakdowns(job: JobSummary) -> list[Listing]:
    return [regions(job), nodes(job), domains(job), functions(job), virtual_node(job)]


def _rest(count: int, noun: str) -> str:
    return f"And {units.counted(count, 'more ' + noun)}: see --json. " if count > 0 else ""


def tree(job: JobSummary) -> Listing:
    root = call_tree.build_tree(job)
    rows = []
    for branches, names, call in call_tree.outline(root):
        chain = names
        if len(names) > 2 and len(branches + " > ".join(names)) > MAX_CHAIN_LENGTH:
            chain = [names[0], "…", names[-1]]
        mark = "region" if call.region else ""
        rows.append([branches + plain(" > ".join(chain)), units.share(call.time_s, root.time_s), mark])
    caption = "Time is CPU time in all threads, and includes the functions called."
    if any(row[0].endswith(WAIT) for row in rows):
        caption += f" {WAIT} is time spent waiting in MPI, OpenMP or a GPU's runtime."
    if job.has_libraries:
        caption += " A library's inner calls are folded into the first; --speedscope has them all."
    if root.region:
        caption += " The whole program was tuned as one region, by the steps that it printed."
    elif job.regions:
        caption += " A region is a function that runs long enough to get clocks of its own."
    if len(rows) > MAX_TREE_LINES:
        caption += " The flame graph of --html has the whole tree."
    return Listing(
        units.marked("Call tree", job.simulated), ["Function", "Time", ""], rows[:MAX_TREE_LINES], caption
    )


def functions(job: JobSummary) -> Listing:
    busiest = [(name, share) for name, share in call_tree.self_shares(job)[:6] if share >= 0.005]
    rows = [[plain(name), f"{share:.1%}"] for name, share in busiest]
    hint = words.debug_hint(
        [*(name for name, _ in busiest), *(region.path[-1] for region in job.regions if region.path)]
    )
    return Listing(units.marked("Busiest functions", job.simulated), ["Function", "Own time"], rows, hint)


def regions(job: JobSummary) -> Listing:
    names = names_of_regions(job)
    metered, axes = job.energy_j is not None, job.axes
    inside_j = sum(region.energy_j or 0.0 for region in job.regions)
    whole_j = max(job.energy_j or 0.0, inside_j)
    rows = []
    for region in job.regions[:MAX_ROWS]:
        energy = [units.joules(region.energy_j), units.share(region.energy_j, whole_j)] if metered else []
        clocks = [units.gigahertz(region.chosen.get(axis)) for axis in axes]
        rows.append([names[region.path], units.duration(job.time_in(region)), *energy, *clocks])
    header = ["Region", "Time", "Energy", "Share"] if metered else ["Region", "Time"]
    header += [f"{plain(axis)} GHz" for axis in axes]
    caption = _rest(len(job.regions) - MAX_ROWS, "region")
    if metered and rows:
        if (outside_j := whole_j - inside_j) > 0.005 * whole_j:
            rows.append(["(outside regions)", "", units.joules(outside_j), units.share(outside_j, whole_j)])
        caption += f"Energy covers {plain(job.coverage)}, shared out by the ranks' time in each region. "
    if axes:
        own = (
            '; "own" means that it was left alone' if any("own" in row[-len(axes) :] for row in rows) else ""
        )
        caption += f"Each clock is the upper limit that hpctune chose{own}.{words.axes_explained(axes)} "
    uncounted = [names[region.path][:60] for region in job.regions[:MAX_ROWS] if not region.work_unit]
    if uncounted and job.needs_work:
        caption += f"hpctune cannot tune {words.listed(uncounted)}: it found nothing to count progress by."
    title = "Energy by region" if metered else "Time by region"
    return Listing(units.marked(title, job.simulated), header, rows, caption.strip())


def virtual_node(job: JobSummary) -> Listing:
    account, rows, caption = job.virtual, [], ""
    if account and job.changed_clocks and (own := virtual_percentages(account)):
        rows = [
            ["As it ran", units.duration(account.time_s), units.joules(account.energy_j)],
            ["Untuned", units.duration(account.untuned_time_s), units.joules(account.untuned_energy_j)],
        ]
        caption = (
            "Unlike hardware, the model knows what the same work costs untuned. "
            f"With {account.unmetered_w:.0f} W that no meter covers, "
            f"and before hpctune's overhead, the run {words.modelled(*own)}."
        )
    return Listing(
        "A check by the virtual node's model (simulated)", ["Work", "Time", "Energy"], rows, caption
    )


def domains(job: JobSummary) -> Listing:
    energies = job.domain_energies_j if job.energy_j else {}
    # Not the job's energy, which is read at other instants than the power logs.
    whole_j = sum(energy_j or 0.0 for domain, energy_j in energies.items() if domain.in_total)
    rows = [
        [
            plain(f"{domain.name}, {domain.source}"),
            units.joules(energy_j),
            units.share(energy_j, whole_j) if domain.in_total else "-",
        ]
        for domain, energy_j in energies.items()
    ]
    overlaps = any(row[-1] == "-" for row in rows)
    caption = "A meter with no share overlaps others, and is left out of the total." if overlaps else ""
    return Listing(
        units.marked("Energy by meter", job.simulated), ["Meter", "Energy", "Share"], rows, caption
    )


def nodes(job: JobSummary) -> Listing:
    odd = outliers(job.nodes.values())

    def row(node: NodeUse, remark: str = "") -> list[str]:
        remark = f"outlier {odd[node.name]:+.0%}" if node.name in odd else remark
        figures = [units.duration(node.runtime_s), units.joules(node.energy_j), units.watts(node.mean_w)]
        return [plain(node.name), *figures, remark]

    caption = f"Energy covers {plain(job.coverage)}."
    usual = sorted(
        (n for n in job.nodes.values() if n.mean_w and n.name not in odd), key=lambda n: n.mean_w or 0
    )
    if len(job.nodes) <= MAX_ROWS or not usual:
        rows = [row(node) for node in list(job.nodes.values())[:MAX_ROWS]]
    else:
        rows = [row(job.nodes[name]) for name in list(odd)[:MAX_ROWS]]
        rows += [row(usual[-1], "highest"), row(usual[len(usual) // 2], "median"), row(usual[0], "lowest")]
        caption += f" {units.counted(len(odd), 'outlier')} among {len(job.nodes):,} nodes; --json lists all."
    if odd:
        caption += " An outlier's mean power differs from the median node's by the share shown."
    header = ["Node", "Time", "Energy", "Mean power", ""]
    shown = rows if len(job.nodes) > 1 and job.energy_j is not None else []
    return Listing(units.marked("Energy by node", job.simulated), header, shown, caption)
