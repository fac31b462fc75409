"""What the benchmarks share: the loopback model server, peers' environments and Markdown tables."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
QUIET = {
    "OPENAI_API_KEY": "none",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "AGNO_TELEMETRY": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
}


@contextmanager
def model_server():
    with subprocess.Popen([sys.executable, HERE / "server.py"], stdout=subprocess.PIPE, text=True) as server:
        try:
            os.environ.update(QUIET, OPENAI_BASE_URL=server.stdout.readline().strip())
            yield os.environ["OPENAI_BASE_URL"]
        finally:
            server.kill()


def python_with(name, requirements):
    """The interpreter of a peer's own environment, which is made on first use."""
    folder = HERE / ".peers" / name
    if not (folder / "ready").exists():
        subprocess.run(["uv", "venv", "-q", "--clear", "--python", sys.executable, folder], check=True)
        subprocess.run(["uv", "pip", "install", "-q", "--compile-bytecode", "-p", folder, *requirements], check=True)
        (folder / "ready").touch()
    return folder / "bin" / "python"


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))
