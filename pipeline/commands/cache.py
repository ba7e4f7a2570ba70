"""`onnxchain cache`."""

from __future__ import annotations

import dataclasses

import click

from onnxchain.pipeline.commands.common import JSON, command


@command
@click.argument("action", type=click.Choice(["show", "prune", "clear"]), default="show")
@click.option("--max-size", metavar="SIZE", help="Prune to this size, such as 2GB, instead of the size limit.")
@JSON
def cache(action: str, max_size: str | None, json: str | None) -> int:
    """Show the cache's size, prune it, or clear it.

    `prune` removes the least recently used results until the cache fits its size limit. Results that a running job uses
    are never removed. The environment variables ONNXCHAIN_CACHE_DIR and ONNXCHAIN_CACHE_SIZE set the folder and the
    limit.
    """
    from onnxchain.pipeline.byte_sizes import file_size, parse_size
    from onnxchain.pipeline.cache import eviction
    from onnxchain.pipeline.reports.json import FORMAT, write_json
    from onnxchain.pipeline.reports.terminal import print_line
    from onnxchain.runners.cache_folder import cache_folder

    root, limit = cache_folder(), eviction.size_limit()
    size = 0 if action == "clear" else parse_size(max_size, "--max-size") if max_size else limit
    usage = eviction.usage(root)
    if (action != "show" or max_size) and root.is_dir():
        eviction.prune(root, size, thorough=True)
        before, usage = usage, eviction.usage(root)
        print_line(f"Freed {file_size(max(before.bytes - usage.bytes, 0))}")
    if json:
        write_json(json, {"format": FORMAT, "folder": str(root), "limit": limit, **dataclasses.asdict(usage)})
    counts = f"{usage.entries:,} results, {usage.engines:,} engines"
    print_line(f"{root}: {file_size(usage.bytes)} of {file_size(limit)}, {counts}")
    return 0
