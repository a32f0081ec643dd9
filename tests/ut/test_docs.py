"""The manual's links and paths lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*ROOT.glob("*.md"), *MANUAL, *ROOT.glob("benchmarks/*.md"), *ROOT.glob("drafters/*/*.md")]
FOLDERS = r"\.ci|\.github|benchmarks|csrc|deploy|docs|drafters|examples|plugin|tests|tools"
FENCED = re.compile(r"^```.*?^```", re.S | re.M)
each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda it: str(it.relative_to(ROOT)))


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!\w+:)([^)]+)\)", FENCED.sub("", page.read_text())):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", FENCED.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_and_anchor_resolves(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


@each_page
def test_every_repository_path_in_code_exists(page):
    text = page.read_text()
    code = " ".join([*FENCED.findall(text), *re.findall(r"`([^`]+)`", FENCED.sub("", text))])
    paths = re.findall(rf"(?<![\w./-])(?:{FOLDERS})/[\w./-]*", code)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    listed = {path for path, _ in links(ROOT / "README.md")}
    assert [page for page in MANUAL if page.resolve() not in listed] == []


def test_the_table_of_patches_names_every_patch():
    table = (ROOT / "docs/contributing/vllm.md").read_text().partition("| Patch |")[2]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.+?) \|", table, re.M)))
    files = (ROOT / "plugin/patch").glob("*.py")
    patches = [it.stem for it in files if re.search(r"\bPatch\(", it.read_text())]
    assert sorted(listed) == sorted(patches)
