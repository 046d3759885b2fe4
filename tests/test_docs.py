"""Every link in the manual leads somewhere, and so does every path that it names or that names it."""

import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# Files and folders that the user or a tool makes.
NOT_OURS = re.compile(r"(docker/\.env|file\.py|upwell/|models/minilm/.*)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def files():
    listed = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    return subprocess.check_output(listed, cwd=ROOT, text=True).splitlines()


def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def spans(page):
    return [span for block in blocks(page) for span in block.children or []]


def links(page):
    """The file and the anchor of each relative link and image."""
    urls = [urlsplit(url) for span in spans(page) if (url := span.attrGet("href") or span.attrGet("src"))]
    return [
        ((page.parent / (url.path or page.name)).resolve(), url.fragment) for url in urls if not url.scheme
    ]


def anchors(page):
    """As GitHub makes them."""
    found = blocks(page)
    titles = [found[index + 1].content for index, block in enumerate(found) if block.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@each_page
def test_named_source_paths_exist(page, files):
    """A page may give a path from any folder on, as `runtime/runner.py`."""
    code = [each.content for each in blocks(page) + spans(page) if each.type in ("fence", "code_inline")]
    is_source = re.compile(
        r"(benchmarks|client|docker|docs|engine|examples|export|model_repository|server|tests|\.ci)/[\w./-]*"
        r"|\w[\w./-]*(\.py|\.h|\.cpp|/)"
    )
    named = {word for word in re.split(r"[\s\"():]+", " ".join(code)) if is_source.fullmatch(word)}
    known = "".join(f"/{file}/\n" for file in files)
    missing = {path for path in named if f"/{path.rstrip('/')}/" not in known}
    assert {path for path in missing if not NOT_OURS.fullmatch(path)} == set()


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {file for file, _ in links(ROOT / "README.md")} == set()


def test_pages_that_the_source_names_exist(files):
    texts = [(ROOT / file).read_text(errors="ignore") for file in files if not file.startswith("tests/")]
    named = {path for text in texts for path in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", text)}
    assert named and {path for path in named if not (ROOT / path).exists()} == set()
