"""Search over 100,000 chunks, beside Chroma on the same vectors: python benchmarks/retrieval.py

The chunks are real prose, from the docstrings of the installed packages. The first run embeds them, which takes
some minutes, and keeps the vectors.
"""

import asyncio
import json
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
from entrants.work import megabytes

SIZE, QUERIES = 100_000, 200
KEPT = Path(__file__).resolve().parent / ".peers"


def corpus():
    if not (KEPT / "vectors.npy").exists():
        from crewgraph.knowledge import Embedder

        texts = {}
        for folder in ("stdlib", "purelib"):
            for path in sorted(Path(sysconfig.get_path(folder)).rglob("*.py")):
                for docstring in re.findall(r'"""(.*?)"""', path.read_text(errors="replace"), re.DOTALL):
                    texts |= dict.fromkeys(re.findall(r"\w.{80,160}\b", " ".join(docstring.split())))
        chosen = [str(text) for text in np.random.default_rng(1).permutation(list(texts))[: SIZE + QUERIES]]
        assert len(chosen) == SIZE + QUERIES
        chosen[SIZE:] = [" ".join(text.split()[:10]) for text in chosen[SIZE:]]
        KEPT.mkdir(exist_ok=True)
        (KEPT / "texts.json").write_text(json.dumps(chosen))
        np.save(KEPT / "vectors.npy", asyncio.run(Embedder().embed(chosen)))
    return json.loads((KEPT / "texts.json").read_text()), np.load(KEPT / "vectors.npy", mmap_mode="r")


def timed(search, queries):
    found, times = [], []
    for query in queries:
        began = time.perf_counter()
        found.append(search(query))
        times.append(time.perf_counter() - began)
    return found, statistics.median(times) * 1000


def with_crewgraph(texts, vectors, size):
    from crewgraph.knowledge import Embedder, Knowledge

    places = {text.strip(): at for at, text in enumerate(texts)}

    class Known(Embedder):
        async def embed(self, texts, ctx=None):
            return vectors[[places[text.strip()] for text in texts]]

    class Lines(Knowledge):
        async def _chunks(self, text, ctx):
            return [(line, "") for line in text.split("\n")]

    Path("docs").mkdir()
    for at in range(0, size, 50):
        Path(f"docs/{at}.txt").write_text("\n".join(texts[at : at + 50]))
    began, index = time.perf_counter(), Lines("index.db", embedder=Known())
    index.add("docs")
    seconds, memory = time.perf_counter() - began, megabytes()
    with asyncio.Runner() as runner:
        found, by_vector = timed(
            lambda vector: runner.run(index._index.find("", [], vector, 10, {}))[1], vectors[SIZE:]
        )
    whole = Knowledge("index.db")
    hybrid = timed(lambda text: whole.search(text, k=10), texts[SIZE:])[1]
    filtered = timed(lambda text: whole.search(text, k=10, where={"type": "txt"}), texts[SIZE:][:50])[1]
    return (
        seconds,
        memory,
        [[places[hit.text.strip()] for hit in it.values()] for it in found],
        by_vector,
        hybrid,
        filtered,
    )


def with_chroma(texts, vectors, size):
    import chromadb

    client = chromadb.PersistentClient("chroma", chromadb.Settings(anonymized_telemetry=False))
    began, index = (
        time.perf_counter(),
        client.create_collection("chunks", embedding_function=None, metadata={"hnsw:space": "cosine"}),
    )
    for at in range(0, size, 5000):
        index.add(
            [str(id) for id in range(at, at + 5000)], np.array(vectors[at : at + 5000]), documents=texts[at : at + 5000]
        )
    seconds, memory = time.perf_counter() - began, megabytes()
    found, by_vector = timed(lambda vector: index.query([np.array(vector)], n_results=10)["ids"][0], vectors[SIZE:])
    return seconds, memory, [list(map(int, ids)) for ids in found], by_vector, None, None


def main():
    from rig import header, python_with, row

    _, vectors = corpus()
    pythons = {"crewgraph": sys.executable, "chroma": python_with("chroma", ["chromadb"])}
    header(
        "Index", "Chunks", "Indexing", "Peak memory", "Recall at 10", "Vector search", "Whole search", "With a filter"
    )
    for size in (SIZE // 10, SIZE):
        exact = np.argsort(-(vectors[SIZE:] @ vectors[:size].T), axis=1)[:, :10]
        for name, python in pythons.items():
            with tempfile.TemporaryDirectory() as folder:
                printed = subprocess.check_output(
                    [python, Path(__file__).resolve(), name, str(size)], cwd=folder, stderr=-3
                )
            seconds, memory, found, *times = json.loads(printed)
            recall = np.mean([len(set(ids) & set(best)) / 10 for ids, best in zip(found, exact.tolist(), strict=True)])
            shown = (f"{ms:.1f} ms" if ms else "" for ms in times)
            row(name, f"{size:,}", f"{seconds:.1f} s", f"{memory:.0f} MB", f"{recall:.3f}", *shown)


if __name__ == "__main__":
    print(json.dumps(globals()[f"with_{sys.argv[1]}"](*corpus(), int(sys.argv[2])))) if sys.argv[1:] else main()
