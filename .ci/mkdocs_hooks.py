"""MkDocs hooks that make a site of the manual, which is written to be read in the repository."""

import html
import importlib
import os
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
# The site's page for each file that is outside docs/.
OUTSIDE = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    ROOT / "LICENSE": "licence.md",
}
CODE_FOLDERS = ("examples", "research")
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
MATH_FENCE = re.compile(r"^```math\n(.*?)^```", re.DOTALL | re.MULTILINE)
EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_files(files, config):
    pages = {name: path.read_text("utf-8") for path, name in OUTSIDE.items()}
    pages["licence.md"] = "# Licence\n\n" + pages["licence.md"]
    pages |= {f"{folder}.md": _listing(folder) for folder in CODE_FOLDERS}
    reference = _reference()
    for name, text in (pages | reference).items():
        files.append(File.generated(config, name, content=text))
    for notebook in ROOT.glob("examples/*.ipynb"):
        files.append(File.generated(config, f"examples/{notebook.name}", abs_src_path=notebook))

    # The README's table gives the manual's order.
    table = pages["index.md"].partition("## Manual")[2]
    manual = [
        *re.findall(r"\(docs/([\w-]+\.md)", table),
        *sorted(x.name for x in DOCS.glob("*.md")),
    ]
    config.nav = [
        {"Home": "index.md"},
        *dict.fromkeys(manual),
        {"Reference": list(reference)},
        {"Results": sorted(x.relative_to(DOCS).as_posix() for x in DOCS.glob("*/*.md"))},
        *(f"{folder}.md" for folder in CODE_FOLDERS),
        *list(OUTSIDE.values())[1:],
    ]


def on_page_markdown(markdown, page, **_):
    name = page.file.src_uri
    source = next((path for path, x in OUTSIDE.items() if x == name), DOCS / name)

    def moved(link):
        target = Path(os.path.normpath(source.parent / link[0]))
        place, _, anchor = _place_of(target).partition("#")
        path = Path(os.path.relpath(DOCS / place, (DOCS / name).parent)).as_posix()
        return f"{path}#{anchor}" if anchor else path

    markdown = MATH_FENCE.sub(lambda fence: f"\n$$\n{fence[1].strip()}\n$$\n", markdown)
    parts = re.split(r"(```.*?```)", markdown, flags=re.DOTALL)
    return "".join(x if x.startswith("```") else LINK.sub(moved, x) for x in parts)


def on_page_content(content, **_):
    """Browsers draw MathML themselves, so equations need no script and no network."""

    def mathml(equation):
        display = "block" if equation[1] == "div" else "inline"
        return convert(html.unescape(equation[2]), display=display)

    return EQUATION.sub(mathml, content)


def _place_of(path):
    if path in OUTSIDE or path.is_relative_to(DOCS):
        return OUTSIDE.get(path) or path.relative_to(DOCS).as_posix()
    folder, *file = path.relative_to(ROOT).parts
    if path.suffix == ".ipynb":
        return f"{folder}/{path.name}"
    return f"{folder}.md#{path.stem}" if file else f"{folder}.md"


def _listing(folder):
    scripts = sorted(ROOT.glob(f"{folder}/*.py"))
    sections = (f"## {x.stem}\n\n```python\n{x.read_text('utf-8')}```" for x in scripts)
    return "\n\n".join([f"# {folder.capitalize()}", *sections])


def _reference():
    """A page for each package that defines a public name, from the docstrings."""
    import deepity

    public = {f"deepity.{name}": getattr(deepity, name) for name in deepity.__all__}
    pages = {}
    for value in public.values():
        if module := getattr(value, "__module__", None):
            pages.setdefault(module.split(".")[1], []).append(f"{module}.{value.__name__}")
    for name in ("ops", "datasets", "models", "plot", "sklearn"):
        module = importlib.import_module(f"deepity.{name}")
        pages[name] = [f"deepity.{name}.{x}" for x in module.__all__]
    return {
        f"reference/{name}.md": "\n\n".join([f"# {name}", *(f"::: {x}" for x in paths)])
        for name, paths in sorted(pages.items())
    }
