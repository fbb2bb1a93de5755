"""Entry point. What starts once per rank or per job goes around typer, whose import is slow."""

import gc
import sys

# A job's helpers make some 60,000 objects as they load, and almost no garbage. Searching those as often as
# Python does by default would take time from the job.
OBJECTS_PER_COLLECTION = 50_000


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] in (["run"], ["_agent"]):
        gc.set_threshold(OBJECTS_PER_COLLECTION)
    if arguments[:1] == ["run"]:
        from hpctune.rank.start import run

        run(arguments[1:])
        arguments = ["run", "--help"]
    elif arguments in (["prolog"], ["epilog"], ["tick"]):
        from hpctune.privileged import run_hook

        return run_hook(arguments[0])
    elif arguments == ["_setter"]:
        from hpctune.privileged import setter

        setter.serve()
    elif arguments == ["_agent"]:
        from hpctune.agent.serving import serve
        from hpctune.simulation.virtual.handle import VirtualNode
        from hpctune.views.summary import summary_lines

        serve(summary_lines, VirtualNode)
    from hpctune.cli import app

    return app.main(arguments)


if __name__ == "__main__":
    sys.exit(main())
