import html
import json
import re
import subprocess

import pytest

from hpctune.cli.app import main
from hpctune.model.settings import Setting
from hpctune.store.records import Domain
from hpctune.store.run_folder.writer import RunWriter
from tests.support.runs import node_data, write_node, write_run

HOSTILE = [
    "</script><script>window.hacked=1</script><!--",
    '<img src=x onerror="window.hacked=1">',
    '<a href="#x">link</a><b>%{x}&amp;',
    "std::vector<int>::operator<< {{ 7*7 }}",
]
# Runs after the page's own scripts: zooms both figures, hovers, and writes down what the browser shows.
PROBE = """<script>
const faults = [];
for (const kind of ["error", "unhandledrejection", "securitypolicyviolation"])
  addEventListener(kind, event => faults.push(kind + " " + (event.message || event.blockedURI)));
const texts = selector => [...document.querySelectorAll(selector)].map(node => node.textContent);
const pause = () => new Promise(resume => setTimeout(resume, 1000));
addEventListener("load", async () => {
  await pause();
  const seen = {flame: texts("#flame .slicetext"), legend: texts("#timeline .legendtext")};
  seen.cells = texts("td");
  const slice = [...document.querySelectorAll("#flame .slice")]
    .find(s => s.textContent.startsWith("<img"));
  slice.dispatchEvent(new MouseEvent("mouseover", {bubbles: true}));
  seen.hover = texts("#flame .hovertext");
  slice.dispatchEvent(new MouseEvent("click", {bubbles: true}));
  await pause();
  const [flame, timeline] = ["flame", "timeline"].map(id => document.getElementById(id));
  seen.zoomed = flame.data[0].labels[flame.data[0].level];
  await Plotly.relayout(timeline, {"xaxis.range": [1, 2]});
  seen.ticks = texts("#timeline .xtick");
  seen.elements = document.querySelectorAll("main img, main b, main a[*|href]").length;
  Object.assign(seen, {faults, hacked: "hacked" in window, title: texts("h1")[0]});
  document.documentElement.textContent = JSON.stringify(seen);
});
</script>"""


def timeline_figure(tmp_path):
    assert main(["report", str(tmp_path / "r"), "--html", str(tmp_path / "page.html")]) == 0
    figures = re.search(r"Object.entries\((\{.*\})\)\) \{\n  Plotly", (tmp_path / "page.html").read_text())[1]
    return json.loads(figures)["timeline"]


@pytest.mark.needs("chromium")
def test_in_a_browser_the_figures_zoom_and_hostile_names_stay_text(tmp_path):
    turn = [(("main", HOSTILE[0], name), 3.0, 100.0 + 50 * n) for n, name in enumerate(HOSTILE[1:])]
    write_node(tmp_path / "r", HOSTILE[1], turns=2, turn=turn, command=[HOSTILE[0]], notices=HOSTILE)
    page = tmp_path / "page.html"
    assert main(["report", str(tmp_path / "r"), "--html", str(page)]) == 0
    page.write_text(page.read_text().replace("</head>", PROBE + "</head>", 1))

    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"]
    browser += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser += [
        f"--user-data-dir={tmp_path}/profile",
        "--window-size=1600,2000",
        "--virtual-time-budget=9000",
    ]
    shown = subprocess.run(
        [*browser, "--dump-dom", page.as_uri()], capture_output=True, text=True, check=True
    )
    seen = json.loads(html.unescape(re.search(r"<html[^>]*>(.*)</html>", shown.stdout, re.DOTALL)[1]))

    assert (seen["hacked"], seen["faults"], seen["elements"]) == (False, [], 0)
    assert HOSTILE[0] in seen["title"]
    assert set(HOSTILE) <= set(seen["flame"])
    assert set(HOSTILE[1:]) <= set(seen["legend"]) & set(seen["cells"])
    assert seen["hover"][0].startswith(HOSTILE[1] + "600 J")
    assert html.unescape(seen["zoomed"]) == HOSTILE[1]
    assert (min(seen["ticks"]), max(seen["ticks"])) == ("1", "2")


def test_with_no_meter_the_page_has_a_flame_graph_by_time_and_no_timeline(tmp_path):
    write_run(tmp_path / "r", metered=False)
    assert main(["report", str(tmp_path / "r"), "--html", str(tmp_path / "page.html")]) == 0
    body = (tmp_path / "page.html").read_text().split("<script>")[0]
    assert "Flame graph, by time" in body
    assert "not measured" in body
    assert 'id="timeline"' not in body


def test_commands_are_code_and_a_long_name_keeps_to_one_line(tmp_path):
    name = "solve<" + "Matrix, " * 60 + ">"
    write_run(tmp_path / "r", turn=[(("main", name), 3.0, 100.0)], metered=False, policy="guarded")
    assert main(["report", str(tmp_path / "r"), "--html", str(tmp_path / "page.html")]) == 0
    body = (tmp_path / "page.html").read_text().partition("</main>")[0]
    assert "<code>hpctune doctor</code>" in body and "`" not in body
    assert max(len(html.unescape(cell)) for cell in re.findall(r"<td[^>]*>(.*?)</td>", body)) <= 70


def test_power_is_drawn_at_one_pace_although_the_log_slows_down(tmp_path):
    record, _, timeline = node_data()
    early = [((tick + 1) / 10, 0.1, "package-0", 100.0 + 80 * (tick % 2)) for tick in range(100)]
    late = [(second + 1.0, 1.0, "package-0", 140.0) for second in range(10, 30)]
    RunWriter(tmp_path / "r", record).flush(record, early + late, timeline)
    assert timeline_figure(tmp_path)["data"][0]["y"] == pytest.approx([140] * 31)


def test_the_clocks_are_drawn_beside_the_power_and_the_nodes_own_is_its_highest(tmp_path):
    record, power, _ = node_data()
    timeline = [
        (2.0, 0, None, Setting(core=1600)),
        (5.0, 1, None, Setting(core=1200)),
        (7.0, 0, None, Setting()),
    ]
    RunWriter(tmp_path / "r", record).flush(record, power, timeline)
    lines = {line["name"]: line for line in timeline_figure(tmp_path)["data"]}
    assert (lines["core clock"]["x"], lines["core clock"]["y"]) == ([0, 2, 7, 30], [2.4, 1.6, 2.4, 2.4])
    assert lines["uncore clock"]["y"] == [2.4, 2.4]


def test_the_jumps_of_a_gpus_meter_are_not_drawn_as_power(tmp_path, capsys):
    record, _, timeline = node_data(domains=[Domain("gpu-0", "NVML", True)])
    power = [((tick + 1) / 10, 0.1, "gpu-0", 1400.0 * (tick % 2)) for tick in range(300)]
    RunWriter(tmp_path / "r", record).flush(record, power, timeline)
    assert timeline_figure(tmp_path)["data"][0]["y"] == pytest.approx([700] * 31)
    assert re.search(r"^ +700.0 W ", capsys.readouterr().out, re.MULTILINE)
