"""The examples in the README and in docs/ run, their links resolve, and the index is complete.

A page's Python blocks run in order and share their names. A block that starts with `>>>` is a doctest. One word after
the opening "```python" changes that:

    gpu            runs only where there is a GPU
    transformers   runs only where that library is installed
    torchrun       runs on two ranks, and must print the lines of the console block after it
    fragment       is only parsed
"""

import ast
import doctest
import importlib.util
import re
import sys
from typing import NamedTuple

import pytest
import torch
from support import ROOT, run_python

import tritongrad

README, API = ROOT / "README.md", ROOT / "docs/api.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("benchmarks/**/*.md")])
FENCE = re.compile(r"^( *)```(\w*) *(.*?)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


class Block(NamedTuple):
    language: str
    marker: str
    code: str
    line: int


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(match[2], match[3], re.sub(f"(?m)^{match[1]}", "", match[4]), text.count("\n", 0, match.start(4)))
        for match in FENCE.finditer(text)
    ]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def _run(block, page, names):
    if not block.code.startswith(">>>"):
        exec(compile("\n" * block.line + block.code, page, "exec"), names)
        return
    test = doctest.DocTestParser().get_doctest(block.code, names, page.name, str(page), block.line)
    assert not doctest.DocTestRunner(verbose=False).run(test, clear_globs=False).failed
    names.update(test.globs)


@each_page
def test_examples_run(page):
    # The README's examples get pasted as they stand, so they bring their own imports.
    names = {"__name__": "__main__"} | ({} if page == README else {"torch": torch, "tritongrad": tritongrad})
    runs = {"": True, "gpu": torch.cuda.is_available(), "transformers": importlib.util.find_spec("transformers")}
    with tritongrad.routing("auto"):
        for block in blocks(page):
            if block.language != "python":
                continue
            assert block.marker in (*runs, "torchrun", "fragment"), f"{page.name}:{block.line}"
            if runs.get(block.marker):
                _run(block, page, names)
            elif not block.code.startswith(">>>"):
                ast.parse(block.code)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")
@pytest.mark.parametrize(
    "page, at",
    [
        pytest.param(page, at, id=page.name)
        for page in PAGES
        for at, block in enumerate(blocks(page))
        if block.marker == "torchrun"
    ],
)
def test_torchrun_examples_print_what_they_show(page, at, tmp_path):
    example, console = blocks(page)[at : at + 2]
    command, *shown = console.code.splitlines()
    *options, name = command.removeprefix("$ torchrun").split()
    (tmp_path / name).write_text(example.code)
    variables = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    output = run_python("-m", "torch.distributed.run", *options, tmp_path / name, TRITON_INTERPRET=None, **variables)
    assert set(shown) <= set(output.splitlines())


def _anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in _anchors(target), link


@pytest.mark.parametrize(
    "module", [tritongrad, tritongrad.nn, tritongrad.strided, tritongrad.distributed], ids=lambda each: each.__name__
)
def test_the_index_names_every_export(module):
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]*)`", prose(API)))))
    assert not set(module.__all__) - words
