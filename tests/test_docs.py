import re

from moose_py.frontends.onnx import HANDLERS
from scripts.generate_protos import REPOSITORY


def test_the_readme_example_runs(capsys):
    [example] = re.findall(r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out.startswith("[0.81757")


def test_the_listed_onnx_ops_are_those_that_have_handlers():
    listed = re.search(r"^Abs, .*?\.$", (REPOSITORY / "docs/predictors.md").read_text(), re.DOTALL | re.MULTILINE)
    assert re.findall(r"\w+", listed[0]) == sorted(name for _, name in HANDLERS)


def test_links_lead_somewhere():
    for page in [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
