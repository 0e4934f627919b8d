"""Sphinx's settings for the manual. `make site` builds it, and treats every warning as an error."""

from moose_runtime import __version__

project = "moose-py"
release = __version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "literal"  # single backticks in a docstring mean code, as in Markdown
myst_heading_anchors = 3

autodoc_default_options = {"members": True, "show-inheritance": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"moose-py {release}"
html_show_copyright = False
