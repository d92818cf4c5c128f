"""Fills the pages in templates/, which have no script and nothing to fetch. Text is escaped unless marked safe."""

import jinja2

from ucm.report.terminal import printable


def render_page(template: str, title: str, **values: object) -> str:
    loader = jinja2.PackageLoader("ucm.report")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, finalize=_shown)
    return pages.get_template(template).render(title=title, **values)


def _shown(value: object) -> object:
    return printable(value, keep="\n") if type(value) is str else value  # markup is a subclass
