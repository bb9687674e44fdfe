"""Looking into a stored journal."""

import json

from support import kyvvu

from kyvvu_core.journal import Locations


def database(store):
    return Locations.read([store]).database(create=False)


def change(store, sql, *values):
    database(store).run(lambda execute: execute(sql, values) and None)


def log(store, *arguments, code=0):
    result = kyvvu("log", *arguments, "--log-location", store)
    assert result.exit_code == code, result.output
    return result


def exported(store, *arguments):
    return [json.loads(line) for line in log(store, "export", *arguments).stdout.splitlines()]
