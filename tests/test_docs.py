"""The README and docs/ say what the code does: their samples run, their links lead somewhere."""

import doctest
import re
import runpy
import shlex
from pathlib import Path

import pytest

from sharded import cli
from sharded.runtime import session

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
BLOCKS = {name: re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text) for name, text in PAGES.items()}
PYTHON, SHELL = {"python", "pycon"}, {"sh", "bash", "console"}


def blocks_of(page, languages):
    return [(language, code) for language, code in BLOCKS[page] if language in languages]


def without_sites(output):
    return re.sub(r"(?m) at .*:\d+$", "", output)


@pytest.mark.parametrize("page", PAGES)
def test_no_sample_is_overlooked(page):
    assert 2 * len(BLOCKS[page]) == PAGES[page].count("```")
    for language, code in BLOCKS[page]:
        assert language in PYTHON | SHELL or (language == "text" and ">>>" not in code)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page, PYTHON)])
def test_the_samples_of_a_page_run_in_order(page, stopped, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if page != "README.md":
        monkeypatch.setenv("SHARDED_BACKEND", "local")
    variables = {"__name__": "__main__"}
    for language, code in blocks_of(page, PYTHON):
        if language == "python":
            exec(compile(code, page, "exec"), variables)
        for example in doctest.DocTestParser().get_examples(code):
            capsys.readouterr()
            exec(compile(example.source, page, "single"), variables)
            assert without_sites(capsys.readouterr().out) == without_sites(example.want)
    assert session._runtime is not None


def test_the_commands_print_what_their_page_shows(stopped, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDED_BACKEND", "local")
    transcript = "".join(code for _, code in blocks_of("docs/command-line.md", SHELL))
    for line, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", transcript):
        program, *arguments = shlex.split(line)
        if program == "python":
            exec(arguments[1], {})
        else:
            assert (program, cli.main(arguments)) == ("sharded", 0)
        assert capsys.readouterr().out == shown


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", PAGES[page])
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        if heading:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page != "README.md" and f"({page})" not in PAGES["README.md"]] == []


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/list_api.py"))
    assert script["page"]() == PAGES["docs/api.md"], script["__doc__"]
