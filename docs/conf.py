"""Sphinx configuration for the site: the README, the pages of docs/, and a reference generated from the docstrings.

The source directory is the repository root, so that relative links also work on GitHub. scripts/site.sh runs Sphinx.
"""

import itertools
import re
import textwrap
from pathlib import Path

from typer.testing import CliRunner

import pmjax
from pmjax.cli.commands import app as cli

ROOT = Path(__file__).parents[1]

# The site's sidebar: the pages of docs/ by section. Sphinx warns of a page that is not listed.
TABLE_OF_CONTENTS = {
    "Getting started": ["tutorial", "paper"],
    "Games": ["games", "files", "lower-bound", "linear", "arms", "contexts"],
    "Simulations": ["simulation", "runs", "delay", "agent", "gradients", "gpu"],
    "Learners": ["learners", "confidence-learners", "ids", "solver", "evidence"],
    "Experiments": ["sweeps", "results", "figures", "tables", "command-line"],
    "Extending pmjax": ["own-learner", "ftrl", "own-environment"],
    "Implementation": ["speed", "architecture"],
    "Reference": ["api/pmjax", "api/games", "api/ftrl", "api/plots", "api/types", "api/commands"],
}

project = "pmjax"
release = pmjax.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "docs/*.md", "docs/api/*.rst"]
exclude_patterns = [".*", "site"]
html_theme = "furo"
html_title = f"pmjax {release}"
html_show_copyright = False
html_copy_source = False
myst_heading_anchors = 4
smartquotes_action = "D"  # dashes only, as between a parameter and its description; quotes stay as in code

default_role = "literal"
autodoc_default_options = {"members": True, "imported-members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give shapes instead
autodoc_inherit_docstrings = False
napoleon_custom_sections = [("Attributes", "params_style")]
toc_object_entries_show_parents = "hide"


def preprocess_page(app, name, source):
    """Replace each link to a directory by its text, and append the table of contents and the commands' help."""

    def replace_link(match):
        return match[1] if (ROOT / name).parent.joinpath(match[2]).is_dir() else match[0]

    source[0] = re.sub(r"\[([^\]]+)\]\(([\w./-]+)\)", replace_link, source[0])
    if name == root_doc:
        for caption, pages in TABLE_OF_CONTENTS.items():
            entries = [f"docs/{page}" for page in pages]
            source[0] += "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *entries, "```", ""])
    if name == "docs/api/commands":
        source[0] += format_command_help()


def format_command_help():
    """Return the `--help` text of the program and of each command, as sections of reStructuredText."""
    sections = []
    for arguments in [], *([command.name] for command in cli.registered_commands):
        title = " ".join(["pmjax", *arguments])
        help_text = CliRunner().invoke(cli, [*arguments, "--help"], prog_name="pmjax", catch_exceptions=False).output
        sections += ["", title, "-" * len(title), "", ".. code-block:: text", "", textwrap.indent(help_text, "   ")]
    return "\n".join(sections)


def convert_docstring(app, object_type, name, documented_object, options, lines):
    """Convert plain text, with `code`, indented formulas, examples and sections such as Args, to reStructuredText."""
    converted_lines = []
    for is_blank, group in itertools.groupby(lines, lambda line: not line.strip()):
        block = list(group)
        if not is_blank and block[0].startswith(" "):
            block = ["..", "", "::", "", *block]
        elif not is_blank and not block[0].startswith(">>>"):
            block = re.sub(r"(`[^`]+`)(\w?)|[*|_\\]", escape_markup, "\n".join(block)).split("\n")
            if re.fullmatch(r"[A-Z]\w+:", block[0]):
                block = [re.sub(r"^ {4}[^:]+:", lambda match: match[0].replace("\\", ""), line) for line in block]
        converted_lines += block
    lines[:] = converted_lines


def escape_markup(match):
    """Escape a character that reStructuredText reads as markup, or separate `code` from a following letter."""
    code, letter = match.groups()
    if not code:
        return "\\" + match[0]
    return f"{code}\\ {letter}" if letter else code


def is_undocumented_field(app, object_type, name, documented_object, skip, options):
    return skip or str(documented_object.__doc__).startswith("Alias for field number")


def write_index_page(app, error):
    if not error:
        Path(app.outdir, "index.html").write_bytes(Path(app.outdir, f"{root_doc}.html").read_bytes())


def setup(app):
    app.connect("source-read", preprocess_page)
    app.connect("autodoc-process-docstring", convert_docstring, priority=400)  # before Napoleon reads the sections
    app.connect("autodoc-skip-member", is_undocumented_field)
    app.connect("build-finished", write_index_page)
