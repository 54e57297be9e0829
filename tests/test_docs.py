"""Every `python` block in the README and the docs runs, and every link and named test exists.

A page's blocks run in order, in one namespace, in a process of their own. The model's side of it is
`SCRIPT` in tests/doc_scripts/<page>.py. A page whose blocks define tests is run by pytest.
"""

import ast
import asyncio
import importlib
import importlib.util
import inspect
import re
import sys
import types
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

import bide
from tests.site import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page):
    """Each block's code, pushed down to its own line numbers."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, each.start(1)) + each[1] for each in found]


async def accept(request):
    return web.json_response(await request.json())


@pytest.mark.parametrize("page", [each for each in PAGES if blocks(each)], ids=lambda page: page.name)
async def test_the_examples_run(page, site, endpoint, tmp_path):
    name = f"tests.doc_scripts.{page.stem.lower().replace('-', '_')}"
    if importlib.util.find_spec(name):
        endpoint.script(importlib.import_module(name).SCRIPT)
    command = ["-m", "tests.test_docs", page]
    if "async def test_" in (code := "\n".join(blocks(page))):
        (tmp_path / "test_page.py").write_text(code, encoding="utf-8")
        command = ["-m", "pytest", "-q", "-o", "asyncio_mode=auto", "test_page.py"]
    async with RawTestServer(accept) as webhook:
        env = site.env | {"BIDE_HOME": str(tmp_path / "home"), "WEBHOOK_URL": str(webhook.make_url("/"))}
        process = await asyncio.create_subprocess_exec(sys.executable, *command, cwd=tmp_path, env=env)
        try:
            assert await asyncio.wait_for(process.wait(), 100) == 0
        finally:
            if process.returncode is None:
                process.kill()
    assert endpoint.refusals == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
    for file, test in re.findall(r"`(test_\w+\.py)::(\w+)`", text):
        assert f"def {test}(" in (ROOT / "tests" / file).read_text(encoding="utf-8"), test


def test_the_reference_has_every_public_name_and_argument():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert all(getattr(bide, name) for name in bide.__all__)
    arguments = [name for each in (bide.Agent, bide.Engine) for name in inspect.signature(each).parameters]
    methods = [name for each in (bide.Engine, bide.Run) for name in vars(each) if name[0] != "_"]
    assert [
        name
        for name in (*bide.__all__, *arguments, *methods)
        if not re.search(rf"`[^`\n]*\b{name}\b[^`\n]*`", reference)
    ] == []


async def run(page):
    module = sys.modules["page"] = types.ModuleType("page")
    for block in blocks(page):
        result = eval(compile(block, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module))
        if inspect.iscoroutine(result):
            await result


if __name__ == "__main__":
    asyncio.run(run(Path(sys.argv[1])))
