"""Every Python block in the README and the manual runs, and every link leads somewhere."""

import json
import re
from pathlib import Path

import matplotlib
import pytest

import deepity as dp

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(<!-- needs a GPU -->\s*)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_code_blocks_run(page, device, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "manual"}
    for block in BLOCK.finditer(text):
        if device != "cpu" or not block[1]:
            lines_before = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(lines_before + block[2], str(page), "exec"), namespace)


def test_the_notebook_runs(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    cells = json.loads((ROOT / "examples" / "colab.ipynb").read_text("utf-8"))["cells"]
    install, *code = ("".join(x["source"]) for x in cells if x["cell_type"] == "code")
    assert install.strip() in (ROOT / "docs" / "installing.md").read_text("utf-8")
    exec("\n".join(code), namespace := {"__name__": "notebook"})
    assert namespace["history"]["val_accuracy"][-1] > 0.88


@each_page
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_has_every_public_name():
    named = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text("utf-8")))
    methods = {name for kind in (dp.PCN, dp.FeedbackNet) for name in dir(kind) if name[0] != "_"}
    assert {*dp.__all__, *dp.ops.__all__, *dp.datasets.__all__, *methods} - named == set()
