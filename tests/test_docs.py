import inspect
import re
from pathlib import Path

import pytest

import jaxopt_ext as jx
import jaxopt_ext.keras

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def run_blocks(page):
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(code_blocks(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("page", [*filter(code_blocks, PAGES)], ids=lambda page: page.name)
def test_the_code_blocks_run_and_print_the_reports_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_blocks(page)
    printed = capsys.readouterr().out
    for shown in re.findall(r"^```\n(Tables:.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        assert shown in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not heading or heading in anchors(path)


def test_the_api_page_has_every_public_name():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    listed = re.findall(r"\w+", " ".join(cells))
    assert sorted(listed) == sorted(jx.__all__)


@pytest.mark.parametrize("module", [jx, jaxopt_ext.keras])
def test_every_public_docstring_has_its_arguments_its_result_and_an_example(module):
    for name in module.__all__:
        public = getattr(module, name)
        doc = inspect.getdoc(public)
        entries = re.findall(r"^    ([\w*, ]+): ", doc.partition("\nArgs:")[2], re.MULTILINE)
        described = set(re.findall(r"\w+", " ".join(entries)))
        assert set(inspect.signature(public).parameters) <= described, name
        assert "\nReturns:" in doc or inspect.isclass(public), name
        assert "\nExample:\n    >>> " in doc, name
