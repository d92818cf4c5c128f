"""Every link leads somewhere, and every page can be reached."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.manual.pages import PAGES, ROOT, Page, page


def targets(source):
    """The file and the anchor of each link that stays within the project."""
    for link in map(urlsplit, source.links()):
        if not link.scheme:
            path = source.path.parent / unquote(link.path) if link.path else source.path
            yield path.resolve(), link.fragment


@pytest.mark.parametrize("source", PAGES, ids=repr)
def test_links_lead_to_files_and_headings(source):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in targets(source)
        if not path.exists() or (anchor and anchor not in Page(path).anchors())
    ]
    assert not broken


def test_an_index_lists_every_page():
    listed = {path for name in ("docs/README.md", "docs/measurements/README.md") for path, _ in targets(page(name))}
    unlisted = {each.name for each in PAGES if each.path not in listed}
    assert unlisted == {"README.md", "docs/README.md"}


@pytest.mark.parametrize("source", PAGES, ids=repr)
def test_files_of_the_project_that_a_page_names_exist(source):
    named = re.findall(r"(?<![\w/.-])(?:tools|tests|examples|proto)/[\w/.-]*\w", source.path.read_text())
    assert not [name for name in named if not (ROOT / name).exists()]


def test_each_step_of_the_load_is_in_the_file_that_it_links_to():
    steps = re.findall(r"\[`([\w.]+)`\]\(\.\./([\w/.]+)\)", page("docs/load.md").path.read_text())
    assert steps
    for name, file in steps:
        for part in name.split("."):
            assert re.search(rf"^\s*(class|def|(static )?(void|int)) {part}\b", (ROOT / file).read_text(), re.M), name
