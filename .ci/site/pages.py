"""Gather the site's pages: the manual, the examples, and a reference from docstrings."""

import inspect
import re
import shutil
import sys
from pathlib import Path

import deepity

ROOT = Path(__file__).parents[2]
MODULES = ("ops", "datasets", "models", "plot", "sklearn")
PROJECT = ("examples", "CHANGELOG", "CONTRIBUTING")


def documented(name, value, is_member=False):
    """A directive for a public name, with one inside it for each public member of a class."""
    is_class = inspect.isclass(value)
    if isinstance(value, property):
        heading = f"{{py:property}} {name}"
    else:
        kind = "class" if is_class else "method" if is_member else "function"
        heading = f"{{py:{kind}}} {name}{signature(value)}"
    text = inspect.getdoc(value) or ""
    parts = [re.sub(r"^>>>.*(\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE)]
    if is_class:
        if base := public_base(value):
            parts.append(f"It has the methods of {{py:class}}`~deepity.{base.__name__}`.")
        parts += (documented(*member, is_member=True) for member in members(value))
    fence = "`" * (4 if is_member else 5)  # longer than any within it
    return "\n\n".join([fence + heading, *parts, fence])


def signature(value):
    """Without the annotations, which are in terms of the package's own type names."""
    if inspect.isclass(value) and issubclass(value, BaseException):
        return ""
    whole = inspect.signature(value)
    given = (x for x in whole.parameters.values() if x.name != "self")
    parameters = [x.replace(annotation=x.empty) for x in given]
    text = str(whole.replace(parameters=parameters, return_annotation=whole.empty))
    return re.sub(r"<(?:function )?([\w.]+)[^>]*>", r"\1", text)


def members(kind):
    """Those that a public base lists are left out, unless this class says more about them."""
    ours = {name for x in kind.__mro__ if x.__module__.startswith("deepity") for name in vars(x)}
    for name in sorted(x for x in ours if not x.startswith("_")):
        member, listed = getattr(kind, name), getattr(public_base(kind), name, None)
        is_new = listed is None or inspect.getdoc(listed) != inspect.getdoc(member)
        if is_new and (inspect.isroutine(member) or isinstance(member, property)):
            yield name, member


def public_base(kind):
    return next((x for x in kind.__mro__[1:] if x.__name__ in deepity.__all__), None)


def reference():
    """A page for each package that defines a public name."""
    groups = {}
    for name in deepity.__all__:
        if home := getattr(getattr(deepity, name), "__module__", None):
            groups.setdefault(home.split(".")[1], (deepity, []))[1].append(name)
    groups |= {name: (module := getattr(deepity, name), module.__all__) for name in MODULES}
    for title, (module, names) in sorted(groups.items()):
        heading = f"# {title}\n\n```{{py:currentmodule}} {module.__name__}\n```"
        entries = (documented(name, getattr(module, name)) for name in sorted(names))
        yield f"reference/{title}", "\n\n".join([heading, *entries])


def examples():
    scripts = sorted(ROOT.glob("examples/*.py"))
    listings = (f"## {x.stem}\n\n```python\n{x.read_text('utf-8')}```" for x in scripts)
    return "\n\n".join(["# Examples", *listings])


def contents(caption, pages):
    return f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n" + "\n".join(pages) + "\n```\n"


def gather(folder):
    """The files keep their places, so that the links that work in the repository work here."""
    shutil.rmtree(folder, ignore_errors=True)
    for name in ("docs", "examples", "research"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("CHANGELOG.md", "CONTRIBUTING.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)

    readme, pages = (ROOT / "README.md").read_text("utf-8"), dict(reference())
    # The README's table gives the manual's order.
    ordered = re.findall(r"\((docs/[\w-]+)\.md", readme.partition("## Manual")[2])
    every = sorted(
        x.relative_to(ROOT).with_suffix("").as_posix() for x in ROOT.glob("docs/**/*.md")
    )
    sections = {"Manual": dict.fromkeys(ordered + every), "Reference": pages, "Project": PROJECT}
    index = readme + "".join(contents(*section) for section in sections.items())

    (folder / "reference").mkdir()
    for name, text in (pages | {"index": index, "examples": examples()}).items():
        (folder / f"{name}.md").write_text(text, "utf-8")


if __name__ == "__main__":
    gather(Path(sys.argv[1]))
