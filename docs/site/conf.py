"""Settings for `make site`, which builds the manual from the project's root folder."""

project = "Head Circuits"
root_doc = "docs/site/index"
include_patterns = ["README.md", "docs/*.md", "docs/site/*.rst"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
myst_heading_anchors = 3
default_role = "code"  # docstrings mark code as Markdown does
autodoc_typehints = "none"
