"""Sphinx's settings. `pages.py` gathers what it reads."""

from deepity import __version__

project, release = "Deepity", __version__
html_title, html_theme = "Deepity", "furo"
html_show_copyright = html_copy_source = False
extensions = ["myst_parser"]

# As GitHub reads Markdown.
myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 4
highlight_language = "text"
smartquotes = False

add_module_names = False
toc_object_entries_show_parents = "hide"
maximum_signature_line_length = 90
