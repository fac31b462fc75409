import io
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from crewgraph import Agent, tool
from crewgraph.testing import ScriptedModel

ROOT = Path(__file__).parent.parent
CLI = [sys.executable, "-m", "crewgraph"]


class Crash(BaseException):
    """Ends a run where it stands, as the death of its process would."""


def cli(*args, code=0, **options):
    done = subprocess.run([*CLI, *map(str, args)], capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert done.returncode == code, done.stderr + done.stdout
    assert "Traceback" not in done.stderr, done.stderr
    return done


def write(name, source):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(source))
    return name


def wait_for(condition, seconds=30, every=0.005):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(every)
    return found


def reaches(client, run_id, status, **options):
    return wait_for(lambda: (run := client.get(f"/runs/{run_id}", **options).json())["status"] == status and run)


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def mailer(**options):
    """An unsafe tool, and the list of what it has sent."""
    sent = []

    @tool(**options)
    def send(to: str) -> str:
        """Send an email."""
        sent.append(to)
        return f"sent to {to}"

    return send, sent


def failing(times, then="ok", error=RuntimeError):
    """A function that raises so many times, and the list of its calls."""
    calls = []

    def flaky():
        calls.append(1)
        if len(calls) <= times:
            raise error("boom")
        return then

    return flaky, calls


def last(model):
    return model.requests[-1]["messages"][-1]["content"]


def results(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


def echo(messages):
    return messages[-1]["content"]


def use(tools, *calls, middleware=(), **options):
    """Have an agent make these calls, one a turn, and return what it was told."""
    model = ScriptedModel([*calls, "done"])
    result = Agent("user", model, tools=tools, middleware=middleware).run("go", **options)
    assert result.status == "completed", result.pending
    return results(model.requests[-1])


def pdf(text):
    from pypdf import PdfWriter
    from pypdf.generic import ContentStream, DictionaryObject, NameObject

    def named(**members):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in members.items()})

    writer, out = PdfWriter(), io.BytesIO()
    page, content = writer.add_blank_page(600, 200), ContentStream(None, None)
    font = named(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    page[NameObject("/Resources")] = named(Font=named(F=font))
    content.set_data(f"BT /F 12 Tf 20 100 Td ({text}) Tj ET".encode())
    page.replace_contents(content)
    writer.write(out)
    return out.getvalue()


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state) and not state.startswith("Z")
