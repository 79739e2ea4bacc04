"""The traceability record as a web page. Every value goes through `_tag`, which escapes it."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2rem; border-bottom: 1px solid #8886; }
table { border-collapse: collapse; width: 100%; table-layout: fixed; }
th, td { text-align: left; vertical-align: top; padding: .25rem .6rem; overflow-wrap: anywhere; }
tr:nth-child(even) { background: #8882; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #8882; padding: .4rem .6rem; margin: .3rem 0; }
</style>
"""


def _tag(name: str, text: Any) -> str:
    return f"<{name}>{escape(f'{text:.6g}' if isinstance(text, float) else str(text))}</{name}>"


def _table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = ["".join(_tag("th", cell) for cell in header), *("".join(_tag("td", cell) for cell in row) for row in rows)]
    return "<table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _flow(flow: Mapping[str, Any]) -> str:
    dataset = f", dataset {flow['ds_id']}" if flow["ds_id"] else ""
    pieces = f"{flow['pieces']} piece{'s' * (flow['pieces'] != 1)} in the first batch"
    rows = ([row["action"], row["by"], ", ".join(row["reads"]), ", ".join(row["writes"])] for row in flow["keys"])
    title = _tag("h3", f"{flow['mode']}{dataset}, from epoch {flow['from_epoch']}: {pieces}")
    return title + _table(["step", "by", "reads", "writes"], rows)


def page(record: Mapping[str, Any]) -> str:
    title = f"Run {record['name']}" if record["name"] else "Run"
    body = [
        _tag("title", title),
        _tag("h1", title),
        _tag("p", f"{record['steps']} training steps, of {record['epochs']} planned epochs."),
    ]
    last = [(mode, *entry) for mode, keys in record["results"].items() for entry in sorted(keys.items())]
    if results := [[mode, key, found["step"], found["value"]] for mode, key, found in last]:
        body += [_tag("h2", "Last logged values"), _table(["mode", "key", "step", "value"], results)]
    body += [_tag("h2", "Flow of keys"), *map(_flow, record["flows"]), _tag("h2", "Configuration")]
    for name, items in record["parts"].items():
        body += [_tag("h3", name), *(_tag("pre", item["call"]) for item in items)] if items else []
    body += [_tag("h2", "Packages"), _table(["package", "version"], record["packages"].items())]
    return _HEAD + "\n".join(body) + "\n</html>\n"
