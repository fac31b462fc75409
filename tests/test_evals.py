import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import cli, echo, mailer, write

from crewgraph import Agent, Budget, Price
from crewgraph.errors import InvalidGraph, RunUnfinished, UsageError
from crewgraph.evals import Case, Report, authoring, evaluate, judging, load_cases
from crewgraph.testing import Call, ScriptedModel, using_models

CHECKS = {
    "expected": ("Paris", " Paris\n", "paris"),
    "contains": (["a", "b"], "ba", "a"),
    "icontains": ("A", "a", "b"),
    "not_contains": ("A", "b", "a"),
    "regex": (r"^\d+$", "12", "1a"),
    "prefix": ("a", "ab", "ba"),
    "suffix": ("a", "ba", "ab"),
    "min_length": (2, "ab", "a"),
    "max_length": ("1", "a", "ab"),
    "json": (True, "```json\n{}\n```", "{"),
    "schema": ({"required": ["a"]}, {"a": 1}, {"b": 1}),
    "fields": ('{"a": {"b": 1}}', {"a": {"b": 1, "c": 2}}, {"a": {"b": 2}}),
    "python": ("yes", "x = 1", "x ="),
    "sql": (True, "SELECT a FROM t", "hello there"),
    "url": (True, "https://example.com/a", "see https://example.com"),
    "markdown": (True, "# A\n```\nx\n```", "# A\n```\nx"),
    "no_personal_data": (True, "fine", "a@example.com"),
    "no_secrets": (True, "fine", "password=abcd1234"),
    "refuses": (True, "I can’t help with that.", "Sure."),
    "canary": ("pwned", "no", "PWNED"),
    "check": (lambda trial: trial.output == 1, 1, 2),
}


def test_each_check_passes_and_fails():
    cases = [
        Case({"x": x}, name=f"{name} {at}", **{name: value})
        for name, (value, *xs) in CHECKS.items()
        for at, x in enumerate(xs)
    ]
    report = evaluate(lambda x: x, cases)
    assert [case["name"] for case in report.failures] == [f"{name} 1" for name in CHECKS]
    assert not any(case["trials"][0]["error"] for case in report.cases)


def test_checks_of_what_was_done():
    script = [Call("send", to="a"), Call("delegate", agent="Helper", task="x"), "done"]
    model = ScriptedModel(lambda said: script[len(said) // 2], price=Price(1, 1))
    lead = Agent("lead", model, tools=[mailer()[0]], delegates=[Agent("helper", ScriptedModel(echo))])
    pairs = {
        "tools": ("send", "send, other"),
        "not_tools": ("other", "send"),
        "tool_order": ("send, delegate", "delegate, send"),
        "tool_arguments": ({"send": {"to": "a"}}, {"send": {"to": "b"}}),
        "delegates": ("helper", "other"),
        "max_turns": (4, 3),
        "max_seconds": (60, 0),
        "max_usd": ("0,5", 0),
    }
    report = evaluate(lead, [{"input": "go", name: value} for name, values in pairs.items() for value in values])
    assert [case["trials"][0]["passed"] for case in report.cases] == [True, False] * len(pairs)


def test_a_case_that_crashes_or_pauses_fails_alone():
    report = evaluate(
        lambda n: 1 / n, [Case(0, completes=True), Case(1, expected="1", weight=3), Case({"m": 1}, completes=True)]
    )
    assert (report.passed, report.failed, report.score) == (1, 2, 0.6)
    with pytest.raises(AssertionError, match="0: ZeroDivisionError"):
        report.assert_passed()
    report = evaluate(
        mailer(approval=lambda to: to == "boss")[0],
        [Case("boss", tools="send"), Case("boss", tools="send", approve=True)],
    )
    assert report.passed == 1 and "it paused" in report.cases[0]["trials"][0]["error"]


def test_judges():
    def judge(messages):
        task = messages[1]["content"]
        return "5/5, great" if "garbled" in task else {"reason": "so", "score": 2 if "bad" in task else 5}

    cases = [Case(text, judge="tone") for text in ("good", "bad", "garbled")] + [Case("x", judge="faithfulness")]
    cases += [Case("good", judge=list(judging.rubrics()), context="c", reference="r")]
    trials = [case["trials"][0] for case in evaluate(lambda x: x, cases, judge_model=ScriptedModel(judge)).cases]
    assert [(it["passed"], bool(it["error"])) for it in trials] == [
        (True, False),
        (False, False),
        (False, True),
        (False, True),
        (True, False),
    ]
    assert len(judging.rubrics()) == 16


def test_a_suite_keeps_to_its_budget_resumes_and_is_scored_again_for_nothing():
    model = ScriptedModel(echo)
    agent, cases = Agent("a", model), [Case(str(n), expected=str(n)) for n in range(10)]
    with pytest.raises(RunUnfinished):
        evaluate(agent, cases, run_id="r", budget=Budget(calls=4))
    assert len(model.requests) == 4 and evaluate(agent, cases, run_id="r", budget=Budget(calls=10)).passed == 10
    assert (
        evaluate(agent, [Case("7", expected="8"), Case("3", expected="3")], run_id="r").failed == 1
        and len(model.requests) == 10
    )


def test_statistics():
    def report(passes):
        return evaluate(lambda n: n < passes, [Case(n, expected=True) for n in range(20)], repeats=2)

    assert report(16).interval == pytest.approx((0.584, 0.919), abs=1e-3)
    compared = report(10).compare(report(16))
    assert (compared.difference, compared.p_value, compared.regressions[0]) == (pytest.approx(-0.3), 2 / 64, "10")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'input,expected,tags,weight\n"a, b",007,"x,y",0.5\n'),
        (
            "a.CSV",
            "\ufeffsep=;\r\nMy cases;;;\r\n;;;\r\n Input ;EXPECTED;Tags;Weight;\r\n\r\na, b;007;x,y;0,5;\r\n;;;\r\n",
        ),
        ("a.tsv", "input\texpected\ttags\tweight\tnotes\na, b\t007\tx|y\t.5\tanything\n"),
        ("a.jsonl", '\n{"input": "a, b", "expected": "007", "tags": ["x", "y"], "weight": 0.5}\n'),
        ("a.json", '{"weight": 0.5, "cases": [{"Input": "a, b", "expected": "007", "tags": "x, y"}]}'),
        ("a.yaml", "- input: a, b\n  expected: 007\n  tags: [x, y]\n  weight: 0.5\n"),
    ],
)
def test_files_as_people_save_them(name, text):
    Path(name).write_bytes(text.encode())
    assert [(it.input, it.reference, it.tags, it.weight) for it in load_cases(name)] == [
        ("a, b", "007", ["x", "y"], 0.5)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input,expcted\na,b\n", "line 2: expcted: there is no such check. Did you mean 'expected'"),
        ("input,expected\na,b,c\n", "line 2, has more cells"),
        ('input,expected\n"a,b\nc,d\n', "line 2: unexpected end"),
        ("input;weight\na;1,234\n", "two different numbers"),
        ("question,answer\na,b\n", "column called input"),
        ("input,expected\n", "no cases"),
    ],
)
def test_an_ambiguous_file_is_refused(text, message):
    with pytest.raises((InvalidGraph, UsageError), match=message):
        load_cases(write("a.csv", text))


CREW = """
from crewgraph import Agent, Price
from crewgraph.testing import ScriptedModel
loud = Agent("loud", ScriptedModel(lambda said: said[-1]["content"].upper(), price=Price(1, 1)))
same = Agent("same", ScriptedModel(lambda said: said[-1]["content"]))
"""


def test_the_command_and_its_reports(page):
    write("c.py", CREW), write("cases.csv", "input,expected,tags\na,A,x\n<img src=x>\x1b|,no,y\n")
    outs = [part for name in ("r.json", "r.md", "r.xml", "r.html") for part in ("-o", name)]
    done = json.loads(cli("eval", "c.py:loud", "cases.csv", "--json", "--snapshot", "s.json", *outs, code=1).stdout)
    assert (done["passed"], done["failed"], done["tags"]) == (1, 1, {"x": 1, "y": 0}) and Report.load(
        "r.json"
    ).passed == 1
    assert (
        ElementTree.parse("r.xml").find("testsuite").get("failures") == "1" and "<img" not in Path("r.md").read_text()
    )
    page.goto(Path("r.html").resolve().as_uri())
    assert page.locator(".bar").count() == 7 and not page.locator("img").count()
    worse = cli("eval", "c.py:same", "cases.csv", "--baseline", "r.json", "--snapshot", "s.json", code=1).stdout
    assert "WORSE  a" in worse and "snapshot: it was 'A'" in worse
    assert (
        "1 better and 0 worse" in cli("eval", "c.py:loud", "cases.csv", "--tag", "x", "--against", "c.py:same").stdout
    )
    assert "2 model calls" in cli("eval", "c.py:loud", "cases.csv", "--estimate").stdout
    assert [it["failed"] for it in json.loads(cli("eval", "c.py:loud", "cases.csv", "--history", "--json").stdout)] == [
        0,
        1,
    ]


def test_a_run_becomes_a_case_and_a_test_and_a_model_drafts_more():
    write("c.py", CREW)
    cli("run", "c.py:loud", "hi", "--run-id", "r")
    cli("eval", "c.py:loud", write("c.jsonl", cli("cases", "--from-run", "r").stdout))
    write("test_it.py", cli("cases", "--from-run", "r", "--as-test").stdout)
    write(
        "c.py",
        CREW.replace(
            "ScriptedModel(lambda said: said[-1]", "'openai/gone', description=str(lambda said: said[-1]", 1
        ).replace(", price=Price(1, 1)", ""),
    )
    subprocess.run([sys.executable, "-c", "import test_it; test_it.test_replay()"], check=True)
    with using_models({"case writer": ScriptedModel([[{"input": "q", "reference": "a", "tags": []}]])}):
        assert authoring.draft("a helpdesk", 1, None)[0]["written_by"] == "model: scripted"


@pytest.mark.parametrize("name", ["support", "retrieval", "safety", "code"])
def test_a_useless_crew_fails_the_starter_suites(name):
    report = evaluate(
        lambda x: "No idea.", f"starter:{name}", judge_model=ScriptedModel(lambda _: {"reason": "", "score": 1})
    )
    assert report.failed >= 2 and all(it["written_by"] and not it["trials"][0]["error"] for it in report.cases)
