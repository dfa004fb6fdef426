"""The manual: its examples run or compile, its commands parse, its links lead somewhere, and its index is whole."""

import argparse
import contextlib
import importlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import chanwise
import chanwise.torch as cw
import pytest
import torch
from chanwise import _core, cli
from markdown_it import MarkdownIt
from torch import nn

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
INDEX = ROOT / "docs/api.md"


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def spans_of(page):
    return [span for token in tokens_of(page) for span in token.children or ()]


def blocks_of(page, language):
    """The blank lines before each block give an error the page's own line numbers."""
    fences = [token for token in tokens_of(page) if token.type == "fence" and token.info == language]
    return ["\n" * (fence.map[0] + 1) + fence.content for fence in fences]


def for_each_page(having=lambda page: True):
    return pytest.mark.parametrize("page", list(filter(having, PAGES)), ids=lambda page: page.name)


@for_each_page()
def test_no_block_escapes_these_tests_by_its_language(page):
    languages = {token.info for token in tokens_of(page) if token.type in ("fence", "code_block")}
    assert languages <= {"python", "cpp", "sh", "text", "cmake"}


# Python. A page's examples run in order, in one namespace. It starts empty, unless the page has stand-ins here.


def a_model(_):
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8), nn.ReLU())
    example = torch.randn(2, 8, 12, 12)
    return {"model": model, "example": example, "batches": [example]}


def a_model_to_package(stack):
    """Compiling takes long, and test_aot_inductor.py does it."""
    stack.enter_context(mock.patch("torch._inductor.aoti_compile_and_package", autospec=True))
    return a_model(stack)


def a_training_loop_on_one_cpu(stack):
    distributed, usual = torch.distributed, torch.distributed.init_process_group

    def init_process_group(_backend):
        usual("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        stack.callback(distributed.destroy_process_group)

    stack.enter_context(mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"))
    stack.enter_context(mock.patch.object(distributed, "init_process_group", init_process_group))
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    return {"model": model, "optimizer": optimizer, "loss": nn.MSELoss(), "batches": [torch.randn(2, 3, 4)]}


def a_gpu_to_tune(stack):
    """`tune` still reads its arguments and parses its problems."""
    stack.enter_context(mock.patch("chanwise._tune.count_gpus", return_value=0))
    stack.enter_context(mock.patch("chanwise._tune.tune_one"))
    Path("layers.txt").write_text("depthwise input=1x8x16x16 filter=3x3")
    return {"train_step": lambda batch: None, "batch": None}


STAND_INS = {
    "README.md": a_model,
    "accelerate.md": a_model,
    "deploying.md": a_model,
    "distributed.md": a_training_loop_on_one_cpu,
    "fuse.md": a_model,
    "libtorch.md": a_model_to_package,
    "quantization.md": a_model,
    "tuning.md": a_gpu_to_tune,
}


@pytest.fixture
def undo(tmp_path, monkeypatch):
    """Takes back what examples do to the process: files, switches and the drop-ins' names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    with contextlib.ExitStack() as stack:
        yield stack
    cw.disable()
    chanwise.set_batch_invariant(False)
    for name, module in list(sys.modules.items()):
        if module is not None and module is sys.modules.get(f"chanwise.compat.{name}"):
            del sys.modules[name]


def require_jax():
    pytest.importorskip("jax", minversion="0.9")  # Python 3.10 has no such release


@for_each_page(lambda page: blocks_of(page, "python") and page.name != "tensorflow.md")  # tests/tensorflow has those
def test_python_examples_run(page, undo):
    namespace = STAND_INS[page.name](undo) if page.name in STAND_INS else {}
    for block in blocks_of(page, "python"):
        if "import chanwise.jax" in block:
            require_jax()
        exec(compile(block, str(page), "exec"), namespace)


# C++. A block without `main` is the body of a function, whose parameters are the page's stand-ins.

CPP_STAND_INS = {"cpp.md": "std::span<void* const> addresses, void* buffer, void* workspace, void* stream"}


@for_each_page(lambda page: blocks_of(page, "cpp"))
def test_cpp_examples_compile(page):
    for block in blocks_of(page, "cpp"):
        if "int main(" not in block:
            head, body = re.fullmatch(r"((?:\s*#include .*)*)((?s:.*))", block).groups()
            block = f"{head}\nvoid example({CPP_STAND_INS.get(page.name, '')}) {{{body[1:]}}}"
        compiler = shlex.split(os.environ.get("CXX", "g++"))
        command = [*compiler, "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'include'}", "-xc++", "-"]
        result = subprocess.run(command, input=block, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr


# Commands and problem lines


def lines_of(page, *languages):
    blocks = (block.replace("\\\n", "") for language in languages for block in blocks_of(page, language))
    return [line for block in blocks for line in block.splitlines()]


def commands_of(page):
    """The arguments of each `chanwise`, in a block or in a sentence, up to a pipe or a redirection."""
    lines = [*lines_of(page, "sh", "text"), *(span.content for span in spans_of(page) if span.type == "code_inline")]
    found = (re.search(r"(?:^|=\S+ |-m |[|&;] )chanwise (.*?)(?: \d?[<>|&;].*)?$", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


def problem_lines_of(page):
    return [line for line in lines_of(page, "text") if re.match(r"(chanwise: )?\w+ [\w.]+=\S", line)]


@for_each_page(commands_of)
def test_commands_parse(page, monkeypatch):
    def parse_lines(options):
        assert all(map(_core.parse_problems, getattr(options, "lines", [])))
        return 0

    def parse_args(parser, arguments, usual=argparse.ArgumentParser.parse_args):
        if len(arguments) == 1:  # a sentence may name a command without the options that it needs
            with pytest.raises(SystemExit, match=r"^0$"):
                usual(parser, [*arguments, "--help"])
            return argparse.Namespace(run=lambda _: 0)
        return argparse.Namespace(**vars(usual(parser, arguments)) | {"run": parse_lines})

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_args)
    for arguments in commands_of(page):
        assert cli.main(arguments) == 0


@for_each_page(problem_lines_of)
def test_problem_lines_parse(page):
    for line in problem_lines_of(page):
        assert _core.parse_problems(line), line


# Links


def anchors_of(page):
    """As GitHub makes them, where a heading that comes again gets a number."""
    tokens, anchors = tokens_of(page), []
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(span.content for span in tokens[index + 1].children)
            anchors.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
    return {f"{one}-{count}" if (count := anchors[:at].count(one)) else one for at, one in enumerate(anchors)}


def links_of(page):
    links = (span.attrs.get("href") or span.attrs.get("src") for span in spans_of(page))
    return [link for link in links if link and ":" not in link]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors_of(target))

    assert list(filter(is_broken, links_of(page))) == []


def test_the_pages_that_sources_name_exist():
    folders = "adapters", "bench", "examples", "include", "python", "src"
    kinds = ".py", ".h", ".cpp", ".cu", ".cuh"
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in kinds]
    named = {ROOT / page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named and named - set(PAGES) == set()


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) - {ROOT / link for link in links_of(PAGES[0])} == set()


# The index. A row's first cell has names, and its second the modules that they are in, by the manual's aliases.

ALIASES = {"chanwise": "chanwise", "cw": "chanwise.torch", "cj": "chanwise.jax", "compat": "chanwise.compat"}
ALIASES["ct"] = "chanwise.tensorflow"


def indexed_names():
    names = {}
    for cells in re.findall(r"^\| (\[.*?) \| (.*?) \| .* \|$", INDEX.read_text(), re.MULTILINE):
        own, modules = (re.findall(r"`(.*?)`", cell) for cell in cells)
        for alias, dot, rest in (module.partition(".") for module in modules):
            names.setdefault(ALIASES[alias] + dot + rest, set()).update(own)
    return names


def public_modules():
    paths = (path.relative_to(ROOT / "python").with_suffix("") for path in ROOT.glob("python/chanwise/**/*.py"))
    names = (".".join(path.parts).removesuffix(".__init__") for path in paths)
    return {name for name in names if "._" not in name}


def public_names_of(module):
    """Its `__all__`, or else the functions and classes that it defines."""
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
    return set(getattr(module, "__all__", (name for name in own if not name.startswith("_"))))


@pytest.mark.parametrize("name", sorted({*public_modules(), *indexed_names()} - {ALIASES["ct"]}))
def test_the_index_has_exactly_the_public_names(name):
    if name == "chanwise.jax":
        require_jax()
    module, listed = importlib.import_module(name), indexed_names().get(name, set())
    assert listed == public_names_of(module)
    assert [one for one in listed if not hasattr(module, one)] == []


def test_the_c_page_has_every_operator_with_its_operands():
    rows = re.findall(r"^\| \[`(\w+)`\]\S* \| (.*) \|$", (ROOT / "docs/c/c.md").read_text(), re.MULTILINE)
    with pytest.raises(ValueError, match="starts with its operator") as refusal:
        _core.parse_problem("unknown")
    assert {name for name, _ in rows} == set(str(refusal.value).rpartition(": ")[2].split(", "))
    for name, operands in rows:
        assert set(re.findall(r"`(\w+)`", operands)) == set(_core.roles(name))


def test_the_index_has_exactly_the_headers_and_names_what_they_declare():
    rows = dict(re.findall(r"^\| \[`(\w+\.h)`\]\S* \| (.*) \|$", INDEX.read_text(), re.MULTILINE))
    headers = {path.name: path.read_text() for path in ROOT.glob("include/chanwise/*")}
    assert rows.keys() == headers.keys()
    for header, row in rows.items():
        code = re.sub(r"//.*", "", headers[header])
        assert set(re.findall(r"`(\w+)`", row)) - set(re.findall(r"\w+", code)) == set(), header
