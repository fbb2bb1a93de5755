"""Exports of time-series databases. Each holds 300 W of node n1 and 400 W of n2, among other quantities."""

import contextlib
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.log import read_power_logs
from hpctune.power_logs.options import LogOptions

NODES = {"n1": 300, "n2": 400}
STEPS = range(4)
START_S = 1747215000


def iso(step):
    return f"2025-05-14T09:30:{15 * step:02}Z"


def ns(step):
    return (START_S + 15 * step) * 10**9


def lines(header, *rows, volts=230):
    """Each of `rows` for each node and step."""
    return header + "".join(
        row.format(node=node, w=watts, kw=watts / 1000, v=volts, iso=iso(step), ns=ns(step)) + "\n"
        for row in rows
        for node, watts in NODES.items()
        for step in STEPS
    )


def prometheus(*metrics):
    result = [
        {
            "metric": {"instance": node, "job": "ipmi"} | labels,
            "values": [[START_S + 15 * step, str(value(watts, step))] for step in STEPS],
        }
        for labels, value in metrics
        for node, watts in NODES.items()
    ]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


def wide(header, row):
    return header + "".join(row.format(iso=iso(step), ms=ns(step) // 10**6) + "\r\n" for step in STEPS)


WATTS = {"__name__": "ipmi_dcmi_power_consumption_watts"}, lambda watts, _: watts
VOLTS = {"__name__": "ipmi_voltage_volts", "name": "PSU power"}, lambda *_: 230
FLUX = (
    "#group,false,false,true,true,false,false,true,true,true\n"
    "#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,dateTime:RFC3339,double,string,string,string\n"
    "#default,_result,,,,,,,,\n,result,table,_start,_stop,_time,_value,_field,_measurement,host\n"
)
RANGE = ",,0,2025-05-14T09:00:00Z,2025-05-14T10:00:00Z,{iso},"
INFLUXQL = {
    "results": [
        {
            "statement_id": 0,
            "series": [
                {"name": name, "tags": {"host": node}, "columns": ["time", "mean"],
                 "values": [[iso(step), watts if name == "power" else 45] for step in STEPS]}
                for name in ("temperature", "power")
                for node, watts in NODES.items()
            ],
        }
    ]
}  # fmt: skip

EXPORTS = {
    "Prometheus": prometheus(WATTS),
    "Prometheus, with volts and a cap": prometheus(
        VOLTS,
        WATTS,
        ({"__name__": "node_power_cap_watts"}, lambda *_: 700),
        ({"__name__": "up"}, lambda *_: 1),
    ),
    "Prometheus, a rate": prometheus(({}, lambda watts, _: watts)),
    "Grafana, formatted": wide('\ufeff"Time","n1","n2","inlet"\r\n', "{iso},300 W,0.400 kW,21 °C"),
    "Grafana, for Excel": wide('sep=;\r\n"Time";"n1";"n2"\r\n', "{iso};300 W;400 W"),
    "Grafana, with labels": wide(
        '"Time","watts{node=""n1""}","volts{node=""w1""}","watts{node=""n2""}"\r\n', "{ms},300,230,400"
    ),
    "Grafana, series as rows": lines("Series;Time;Value\n", "{node};{iso};{w}"),
    "Flux": lines(FLUX, RANGE + "{v},voltage,pdu,{node}", RANGE + "{kw},power_kw,pdu,{node}"),
    "Flux, a measurement of power": lines(
        FLUX, RANGE + "{v},volts,power,{node}", RANGE + "{w},input,power,{node}"
    ),
    "Flux, two schemas": lines(FLUX, RANGE + "{v},voltage,pdu,{node}")
    + "\n#datatype,string,long\n"
    + lines(
        ",result,table,_time,host,rack,_field,_measurement,x,y,_value\n", ",,1,{iso},{node},a,power,bmc,,,{w}"
    ),
    "Flux, pivoted": lines(",result,table,_time,host,power,voltage\n", ",_result,0,{iso},{node},{w},{v}"),
    "InfluxQL CSV": lines(
        "name,tags,time,mean\n",
        'voltage,"host={node},rack=a",{ns},{v}',
        'power,"host={node},rack=a",{ns},{w}',
    ),
    "InfluxQL CSV, with Telegraf's units": lines(
        "name,time,host,name,unit,value\n",
        "ipmi_sensor,{ns},{node},ps1,volts,{v}",
        "ipmi_sensor,{ns},{node},pwr_consumption,watts,{w}",
    ),
    "InfluxQL JSON": json.dumps(INFLUXQL),
    "line protocol": lines("# DML\n", 'pdu,host={node},room=a\\ b voltage={v},note="a, b",power={w}i {ns}'),
    "any column of quantities": lines(
        "time,node,what,value\n", "{iso},{node},voltage,{v}", "{iso},{node},power,{w}", "{iso},{node},load,3"
    ),
    "a sensor with several quantities": lines(
        "time,node,sensor,type,value\n",
        "{iso},{node},PSU power,voltage,{v}",
        "{iso},{node},PSU power,power,{w}",
    ),
    "nouns in any order": lines(
        "time,node,metric,value\n", "{iso},{node},power supply current,2", "{iso},{node},current power,{w}"
    ),
    "symbols": lines(
        "time,node,quantity,val\n", "{iso},{node},U,{v}", "{iso},{node},P,{w}", "{iso},{node},I,2"
    ),
    "units in the cells": lines("time,node,value\n", "{iso},{node},{v} V", "{iso},{node},{w} W"),
}


@pytest.mark.parametrize("form", EXPORTS)
def test_each_series_of_power_is_read_and_nothing_else(saved, form):
    path = saved(EXPORTS[form])
    logs = read_power_logs(path)
    assert [(log.watts.tolist(), log.time_s[-1]) for log in logs] == [([300] * 4, 45), ([400] * 4, 45)]
    assert "n1" in logs[0].node and "n2" in logs[1].node
    (total,) = read_power_logs(path, LogOptions(sum=True))
    assert total.watts.tolist() == [700] * 4


@pytest.mark.parametrize("options", [{"power_column": "x"}, {"power_unit": "W"}])
def test_a_column_of_any_name_is_read_by_what_its_rows_say(saved, options):
    text = lines("time,node,what,x\n", "{iso},{node},Voltage,{v}", "{iso},{node},Power,{w}")
    (total,) = read_power_logs(saved(text), LogOptions(sum=True, **options))
    assert total.watts.tolist() == [700] * 4


def test_naming_the_column_of_values_does_not_make_volts_power(saved):
    (total,) = read_power_logs(saved(EXPORTS["Flux"]), LogOptions(power_column="_value", sum=True))
    assert total.watts.tolist() == [700] * 4
    assert total.notices[0] == "Only the rows of 'power_kw' are read, and not 'voltage'"


@pytest.mark.parametrize(
    ("name", "joules"),
    [("node_rapl_package_joules_total", 1), ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 1e-3)],
)
def test_prometheus_counters_become_power(saved, name, joules):
    logs = read_power_logs(saved(prometheus(({"__name__": name}, lambda w, step: w * 15 * step / joules))))
    assert [log.watts.tolist() for log in logs] == [[300] * 3, [400] * 3]


def test_any_label_tells_series_apart(saved):
    feeds = (({**WATTS[0], "feed": feed}, WATTS[1]) for feed in "ab")
    names = [log.node for log in read_power_logs(saved(prometheus(*feeds)))]
    assert names == ["n1 feed=a", "n2 feed=a", "n1 feed=b", "n2 feed=b"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (prometheus(VOLTS), "nothing that is named as power or energy, only 'ipmi_voltage_volts'"),
        (prometheus(({"__name__": "node_load1"}, WATTS[1])), "only 'node_load1'.*--power-unit"),
        (lines(FLUX, RANGE + "{v},voltage,power,{node}"), "only 'voltage'"),
        (lines("time,node,quantity,value\n", "{iso},{node},voltage,{v}"), "only 'voltage'"),
        (wide("Time,n1,n2\n", "{iso},300,400"), "give --power-unit if all but the time hold power"),
        (EXPORTS["Grafana, for Excel"].replace("400 W", "about 400 W", 1), "line 3: 'about 400 W'"),
        (prometheus(), "holds no series"),
        ('{"status": "error", "errorType": "timeout", "error": "too slow"}', "too slow"),
        ('{"data": {"resultType": "vector", "result": []}}', "query_range"),
        ('{"data": {"resultType": "matrix", "result": [{"metric": 3}]}}', "not as Prometheus writes it"),
        ('{"results": [{"statement_id": 0}]}', "holds no series"),
        (EXPORTS["line protocol"] + "pdu power=\n", "line 10"),
    ],
    ids=lambda value: value[:24],
)
def test_an_export_with_no_power_says_why(saved, contents, message):
    with pytest.raises(HpctuneError, match=message):
        read_power_logs(saved(contents))


def test_columns_named_after_addresses_are_power_once_the_unit_is_given(saved):
    logs = read_power_logs(
        saved(wide("Time,10.0.0.1:9290,10.0.0.2:9290\n", "{iso},300,400")), LogOptions(power_unit="W")
    )
    assert [(log.node, log.watts[0]) for log in logs] == [("10.0.0.1:9290", 300), ("10.0.0.2:9290", 400)]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(list(EXPORTS.values())), st.integers(0, 500), st.integers(0, 30), st.text('09,;="e \n{[#')
)
def test_a_damaged_export_never_gives_a_traceback(saved, export, start, length, damage):
    with contextlib.suppress(HpctuneError):
        logs = read_power_logs(saved(export[:start] + damage + export[start + length :]))
        assert all(len(log.time_s) == len(log.watts) > 0 for log in logs)
