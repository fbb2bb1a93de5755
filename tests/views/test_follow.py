import time

from msgspec.structs import replace

from hpctune.store.run_folder.writer import RunWriter
from hpctune.views.report.follow import updates
from tests.support.runs import make_record


def started(folder, **fields):
    record = make_record(**{"started_unix_s": time.time(), "runtime_s": 5} | fields)
    writer = RunWriter(folder, record)
    writer.flush(record, [], [])
    return lambda **changes: writer.flush(replace(record, **changes), [], [])


def test_each_change_is_shown_once_until_the_job_ends(tmp_path):
    flush = started(tmp_path)
    later = iter([{"runtime_s": 5}, {"runtime_s": 10}, {"runtime_s": 12, "finished": True}])
    assert [job.runtime_s for job in updates(tmp_path, lambda _: flush(**next(later)))] == [5, 10]


def test_following_ends_when_the_agents_fall_silent(tmp_path):
    started(tmp_path)
    pauses_s = []
    assert len(list(updates(tmp_path, pauses_s.append))) == 1
    assert sum(pauses_s[:-1]) < 60 <= sum(pauses_s)


def test_a_job_killed_long_ago_is_not_waited_for(tmp_path):
    started(tmp_path, started_unix_s=time.time() - 86_400)
    assert list(updates(tmp_path, sleep=None)) == []
