"""`regraft cache`"""

from typing import Annotated

import typer

from regraft.cli.shared import AsJson, print_json
from regraft.terminal import printable


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete the cached features.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show or clear the cache of features."""
    from regraft.data.cache import Cache

    store = Cache()
    if clear:
        store.clear()
    entries, size = store.usage()
    if as_json:
        print_json({"path": str(store.path), "entries": entries, "bytes": size, "limit": store.limit})
    else:
        print(
            printable(
                f"{store.path}: {entries:,} entries, {size / 1e6:,.0f} MB of at most {store.limit / 1e6:,.0f}."
            )
        )
        print("REGRAFT_CACHE_DIR moves it, and REGRAFT_CACHE_GB sets its limit.")
