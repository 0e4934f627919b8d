import re
import sys
from linecache import clearcache
from pathlib import Path

from scripts.generate_protos import REPOSITORY
from tests.debug.commands import moose

BLOCK = re.compile(r"(?:^`([\w.]+)`\n\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def side(diff, sign):
    return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] == sign)


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    statuses, model = [], Path("risk.py")
    for name, kind, text in BLOCK.findall((REPOSITORY / "docs/debug-tutorial.md").read_text()):
        if name:
            Path(name).write_text(text)
        elif kind == "diff":
            assert side(text, "-") in model.read_text()
            model.write_text(model.read_text().replace(side(text, "-"), side(text, "+")))
            clearcache()
        else:
            command, shown = text.split("\n", 1)
            ran = moose(command.removeprefix("$ moose "))
            pattern = ".*".join(re.escape(part.strip()) for part in shown.split("..."))
            assert re.fullmatch(pattern, (ran.out or ran.err).strip(), re.DOTALL), ran.out or ran.err
            statuses.append(ran.status)
    assert statuses == [0, 1, 1, 0, 0] and "learns" not in ran.out
