"""The plugin leans on vLLM's internals, so it runs only on releases that it was checked against."""

from importlib.metadata import PackageNotFoundError, version

from . import __version__

OLDEST, NEWEST = (0, 32), (0, 36)


def version_fault() -> str | None:
    needs = "lasttoken-vllm {} needs vLLM {}.{} to {}.{}".format(__version__, *OLDEST, *NEWEST)
    try:
        found = version("vllm")
    except PackageNotFoundError:
        return f"{needs}, and this environment has none"
    from packaging.version import Version

    return None if OLDEST <= Version(found).release[:2] <= NEWEST else f"{needs}, and this is {found}"
