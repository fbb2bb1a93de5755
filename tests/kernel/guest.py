"""The guest's first process: it calls the functions that the host names, one line of JSON each."""

import contextlib
import importlib
import json
import os
import sys
import traceback


def serve():
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    print(json.dumps([None, os.uname().release]), file=answers, flush=True)
    for line in requests:
        module, name, arguments = json.loads(line)
        try:
            answer = json.dumps([None, getattr(importlib.import_module(module), name)(*arguments)])
        except BaseException:
            answer = json.dumps([traceback.format_exc(), None])
        print(answer, file=answers, flush=True)


if __name__ == "__main__":
    if server := os.fork():
        with contextlib.suppress(ChildProcessError):
            while os.wait()[0] != server:  # orphans come here
                pass
        sys.exit(1)
    serve()
