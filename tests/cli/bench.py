"""How the tests run `msgxfer bench`, and read what it prints."""

import json
import re

from tests.support.commands import output_of, run

BENCH = ("-m", "msgxfer", "bench")
SHORT_BENCH = (*BENCH, "--sizes", "8,1M", "--seconds", "0.02")
SERVER = (*BENCH, "--listen", "127.0.0.1:0")


def report_of(*arguments, **env):
    return json.loads(output_of(run(*SHORT_BENCH, *arguments, "--json", **env)))


def table_of(output):
    heading, *rows = (re.split(r"\s{2,}", line.strip()) for line in output.splitlines()[2:])
    return [dict(zip(heading, row, strict=True)) for row in rows]
