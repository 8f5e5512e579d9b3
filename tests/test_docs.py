"""The README and docs/ say what the code does: their samples run, their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from sharded.runtime import session

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
SAMPLES = {name: code for name, text in PAGES.items() if (code := re.findall(r"(?ms)^```python\n(.*?)^```", text))}


@pytest.mark.parametrize("page", SAMPLES)
def test_the_samples_of_a_page_run_in_order(page, stopped, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page != "README.md":
        monkeypatch.setenv("SHARDED_BACKEND", "local")
    variables = {"__name__": "__main__"}
    for sample in SAMPLES[page]:
        exec(compile(sample, page, "exec"), variables)
    assert "sh" in variables or session._runtime is not None


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", PAGES[page])
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (ROOT / page).parent.joinpath(target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page != "README.md" and f"({page})" not in PAGES["README.md"]] == []


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/list_api.py"))
    assert script["page"]() == PAGES["docs/api.md"], script["__doc__"]
