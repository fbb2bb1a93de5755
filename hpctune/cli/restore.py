from typing import Annotated

import typer

from hpctune.cli.options import Json


def restore(
    force: Annotated[
        bool, typer.Option("--force", help="Also reset the clocks of a job that still runs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Put back the clocks that killed jobs left changed on this node.

    It is safe at any time, and can be repeated. The exit status is 1 if a value could not be restored.
    """
    from hpctune.hardware.roots import Roots
    from hpctune.model.text import plain
    from hpctune.privileged.leftovers import restore_node
    from hpctune.views.console import print_json

    result = restore_node(Roots.from_environ(), force=force)
    if as_json:
        print_json(result)
    else:
        for line in result.restored + result.in_use + result.failures or ["nothing to restore"]:
            print(plain(line))
    if result.failures:
        raise typer.Exit(1)
