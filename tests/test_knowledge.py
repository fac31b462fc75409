import asyncio
import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, echo, pdf, results, use, write
from hypothesis import given
from hypothesis import strategies as st
from provider import PRICE

from crewgraph import Agent, Budget, tool
from crewgraph.errors import InvalidGraph, RunFailed, RunUnfinished, UsageError
from crewgraph.knowledge import Embedder, Knowledge, Memory, SemanticCache, chunking, embedding, sqlite_index
from crewgraph.specs import load
from crewgraph.testing import Call, ScriptedModel, using_models

pytestmark = pytest.mark.usefixtures("embedder")


@pytest.fixture(params=["sqlite", "postgres"])
def index(request, need):
    if request.param == "sqlite":
        return "index.db"
    url, query = request.getfixturevalue("postgres"), "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"
    need("pgvector", subprocess.check_output(["psql", "-Atc", query, url]))
    return url


@pytest.fixture
def docs():
    write("docs/pets.md", "# Pets\n\nCats sleep for most of the day.")
    write("docs/cars.TXT", "The engine needs fresh oil. Order part ZX-4471.")
    write("docs/deep/food.html", "<style>p{}</style><h1>Bread</h1><p>Knead the dough and bake it.")
    return Path("docs")


def names(hits):
    return [Path(hit.source).name for hit in hits]


def test_search_by_meaning_by_word_and_by_metadata(index, docs):
    kb = Knowledge(index)
    assert kb.search("empty") == []
    kb.add(docs, metadata={"teams": ["a", "b"], "year": 2027})
    kb.add(write("other.txt", "Kittens nap a lot."), metadata={"teams": "c"})
    assert names(kb.search("vehicle maintenance", k=1) + kb.search("ZX-4471", k=1)) == ["cars.TXT"] * 2
    assert names(kb.search("sleepy feline", k=1, where={"teams": "b", "year": 2027})) == ["pets.md"]
    assert names(kb.search("cats", where={"teams": ["c", "d"]})) == ["other.txt"]
    assert kb.search("cats", where={"x' OR 1 --": 1}) == [] and names(kb.search("cats", where={"type": "html"})) == [
        "food.html"
    ]
    with pytest.raises(UsageError, match="built with the embedder"):
        asyncio.run(Knowledge(index, embedder="openai/other").aadd(docs))


def test_adding_again_touches_only_what_changed(index, docs, caplog):
    kb = Knowledge(index)
    kb.add(write("docs2/keep.txt", "Stays.")), kb.add(docs)
    write("docs/pets.md", "Dogs bark."), write("docs/bad.pdf", "junk"), (docs / "cars.TXT").unlink()
    (docs / "link.txt").symlink_to(Path(write("private.txt", "hush")).resolve())
    assert str(kb.add(docs)) == "1 updated, 1 unchanged, 1 removed, 1 skipped, 1 failed" and "bad.pdf" in caplog.text
    texts = {hit.text for hit in kb.search("cats oil dogs", k=9)}
    assert texts == {"Dogs bark.", "Stays.", "# Bread\n\nKnead the dough and bake it."}


def test_every_kind_of_file():
    import pptx

    write("d/t.csv", "Staff list\n\nname;city\n\nA. N.;Oslo\nB. M.;Rome\n")
    Path("d/p.pdf").write_bytes(pdf("Glaciers retreat"))
    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[0]).shapes.title.text = "Quarterly revenue"
    deck.save("d/s.pptx")
    with zipfile.ZipFile("d/w.docx", "w") as word:
        body = "<w:body><w:p><w:r><w:t>Holiday policy</w:t></w:r></w:p></w:body>"
        space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
        word.writestr("word/document.xml", f'<w:document xmlns:w="{space}">{body}</w:document>')
    kb = Knowledge("kb.db")
    assert not kb.add("d").failed and "name: B. M.; city: Rome" in kb.search("Rome", k=1)[0].text
    assert [names(kb.search(query, k=1))[0] for query in ("ice", "earnings", "vacation")] == [
        "p.pdf",
        "s.pptx",
        "w.docx",
    ]


def test_any_text_is_a_query(docs):
    kb = Knowledge("kb.db")
    kb.add(docs)

    @given(
        st.text(st.characters() | st.sampled_from('"*:()^- \0\ud800')) | st.sampled_from(["AND", "NEAR(", "a" * 10**5])
    )
    def check(query):
        assert len(kb.search(query)) == (3 if query.strip() else 0)

    check()


def cross_encoder_that_likes(word):
    """A real ONNX model with the embedder's tokenizer, whose score is how often the word occurs."""
    import onnx.parser

    shutil.copytree(
        embedding._downloaded(embedding.DEFAULT.removeprefix("local/")), "ranker", ignore=lambda *_: ["onnx"]
    )
    token = json.loads(Path("ranker/tokenizer.json").read_text())["model"]["vocab"][word]
    graph = f"""<ir_version: 8, opset_import: ["" : 11]> ranker (int64[B, T] input_ids) => (float[B, 1] logits) {{
        word = Constant<value = int64 {{{token}}}>()
        same = Equal(input_ids, word)
        ones = Cast<to = 1>(same)
        logits = ReduceSum<axes = [1]>(ones)
    }}"""
    Path("ranker/onnx").mkdir()
    onnx.save(onnx.parser.parse_model(graph), "ranker/onnx/model.onnx")
    return str(Path("ranker").resolve())


def test_the_shortcuts_for_a_large_index_and_the_reranker(docs, monkeypatch):
    monkeypatch.setattr(sqlite_index, "EXACT", 1)
    kb = Knowledge("kb.db", reranker=cross_encoder_that_likes("bread"))
    kb.add(docs, metadata={"n": 1}), kb.add(write("x.txt", "Cats sleep."))
    assert names(kb.search("cats", k=1)) == ["food.html"]
    assert "x.txt" not in names(kb.search("cats", where={"n": 1}))


def test_three_ways_of_chunking():
    text = "# Guide\n\n## Install\n\n```\n# not a heading\n```\n\n" + "Run it. " * 30
    assert {context for _, context in chunking.by_structure(text, 100)[1:]} == {"Guide > Install"}
    cats, tax = (
        "Cats purr. Cats chase mice. A cat likes to sleep.",
        "Tax is due in April. File the tax return. Pay the tax.",
    )
    kb = Knowledge("meaning.db", chunking="meaning")
    kb.add(write("a.txt", f"{cats} {tax}"))
    assert {hit.text for hit in kb.search("x")} == {cats, tax}
    kb = Knowledge("context.db", context_model=ScriptedModel(["From the zeppelin manual.", "From a cookbook."]))
    kb.add(write("b.txt", "Turn it twice.")), kb.add(write("c.txt", "Turn it once."))
    assert kb.search("zeppelin", k=1)[0].text == "Turn it twice."


def test_a_paid_embedder_is_charged_and_capped(provider, docs):
    kb = Knowledge("kb.db", embedder=Embedder("openai/e", base_url=f"{provider.url}/v1", price=PRICE))
    with pytest.raises(RunUnfinished, match="budget"):
        kb.add(docs, budget=Budget(usd=1e-6))
    assert provider.usd == 0 and len(kb.add(docs).added) == 3
    before = provider.usd
    assert kb.tool().run("cats", budget=Budget(usd=1)).usage.usd == pytest.approx(provider.usd - before) != 0


def test_citations_keep_their_numbers_across_a_resume(docs):
    Knowledge("kb.db").add(docs)

    def make():
        searches = [Call("search_knowledge", query=query) for query in ("cats", "oil", "sleeping cats")]
        model = ScriptedModel([searches[0], Call("gate"), *searches[1:], "They sleep [1]."])
        return Agent("a", model, tools=[Knowledge("kb.db").tool(k=1), tool(lambda: 1, name="gate", approval=True)])

    (pending,) = make().run("go", run_id="r").pending
    result = (agent := make()).resume("r", answers={pending.id: True})
    assert [said[:3] for said in results(agent.model.requests[-1])] == ["[1]", "1", "[2]", "[1]"]
    assert [(it.number, Path(it.source).name, it.cited) for it in result.sources] == [
        (1, "pets.md", True),
        (2, "cars.TXT", False),
    ]


def test_the_example(docs):
    with using_models({"reader": ScriptedModel(lambda said: said[-1]["content"][:11])}):
        assert (
            load(ROOT / "examples/ask_folder.py").run({"folder": "docs", "question": "cats?"}).output == "[1] pets.md"
        )


def test_memory_is_scoped_and_expires(index):
    memory = Memory(index, scope=lambda ctx: ctx.deps, k=2)

    def told(user, *calls):
        return use([], *calls, middleware=[memory], deps=user)

    facts = [Call("remember", fact=f"The {it} is broken.", importance=1) for it in ("sink", "door", "fan")]
    facts += [
        Call("remember", fact="The user is ill today.", days=-1),
        Call("relate", subject="The user", relation="works at", object="Acme"),
    ]
    told("one", [*facts, Call("remember", fact="Parking costs nothing there.", entities=["acme"])])
    (found,) = told("one", Call("recall", query="Who employs the user?"))
    assert "works at Acme" in found and "Parking" in found and "ill" not in found
    id = next(iter(memory.facts("one")))
    assert told("two", Call("recall", query="Acme"), Call("forget", id=id))[0] == "Nothing is remembered."
    assert len(memory.facts("one")) == 5 and told("one", Call("forget", id=id)) == ["Forgotten."]
    memory.erase("one")
    assert memory.facts("one") == {} and not any(b"arking" in file.read_bytes() for file in Path().glob("index.db*"))
    with pytest.raises(RunFailed) as caught:
        told(None)
    assert isinstance(caught.value.__cause__, InvalidGraph)


def test_a_resumed_run_sees_what_it_first_recalled():
    memory = Memory(scope="me")
    use([], Call("remember", fact="I like tea."), middleware=[memory])
    model = ScriptedModel([Call("gate"), "done"])
    agent = Agent("a", model, tools=[tool(lambda: 1, name="gate", approval=True)], middleware=[memory])
    (pending,) = agent.run("a drink?", run_id="r").pending
    memory.erase("me")
    agent.resume("r", answers={pending.id: True})
    assert "I like tea." in model.requests[-1]["messages"][0]["content"]


def test_the_semantic_cache():
    agent = Agent("a", ScriptedModel(echo), middleware=[SemanticCache(scope=lambda ctx: ctx.deps)])
    first = agent.run("How do I reset my password?", deps="one").output
    assert agent.run("How can I reset my password?", deps="one").output == first
    for user, question in (("two", "How can I reset my password?"), ("one", "How do I not reset my password?")):
        assert agent.run(question, deps=user).output == question


def test_a_long_indexing_shows_its_progress(docs, monkeypatch, capfd):
    monkeypatch.setattr("crewgraph.knowledge.base._QUIET_SECONDS", 0)
    Knowledge("kb.db").add(docs)
    assert "Indexing: 2 of 3 files" in capfd.readouterr().err
