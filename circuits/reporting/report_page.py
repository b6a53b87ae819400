"""A report as one page of HTML, with no script and nothing to fetch.

The template escapes every value, so users' text stays text. The figure is an SVG image.
"""

import base64
from functools import cache

import jinja2

from circuits.charts.export import chart_bytes
from circuits.charts.mechanism import Picture
from circuits.charts.mechanism_words import title_of, warnings_of
from circuits.charts.style import drawable
from circuits.graph.build import Graph, Record
from circuits.graph.circuit_graphs import describe_size
from circuits.graph.figure import OUTPUT
from circuits.graph.outline import Outline, arrow_id
from circuits.reporting import account, claims, sentences

_EDGES_LISTED = 30


def report_html(graph: Graph) -> str:
    about, picture = graph.graph, Picture(graph, titled=False)
    outline, warnings = Outline.of(graph, whole=True), warnings_of(graph)
    names = {name: group["name"] for name, group in outline.by_id.items()} | {OUTPUT: "the logits"}
    cards = [_card(graph, outline, x, names) for x in outline.in_order() if "removed" in x]
    edges = _head_edges(graph)
    return _template().render(
        about=about,
        title=title_of(graph),
        question=account.question(graph),
        warnings=warnings,
        notes=[note for note in about.get("notes", ()) if note not in warnings],
        picture=_picture(picture),
        account=account.account(graph),
        size=describe_size(graph),
        claims=claims.claims(graph),
        file=claims.FILE,
        repeats=claims.Repeats(about),
        cards=cards,
        arrows=[arrow | {"id": arrow_id(arrow)} for arrow in about.get("arrows", ())],
        names=names,
        edges=edges,
        strongest_edges=edges[:_EDGES_LISTED],
        words=sentences,
        carried=account.carried_words,
    )


def _head_edges(graph: Graph) -> list[Record]:
    """Each edge between heads, the strongest first, with its composition score and that's rank."""
    rows = [
        {"edge": ":".join(key), "at": ", ".join(data["at"]), "attribution": data.get("score")}
        | {"kl_share": data.get("kl_share") or 0.0, **data["composition"]}
        for *key, data in graph.edges(keys=True, data=True)
        if "composition" in data
    ]
    return sorted(rows, key=lambda row: (-abs(row["kl_share"]), row["rank"], row["edge"]))


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: drawable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html")


def _picture(picture: Picture) -> Record:
    """The image, and over each box the area that links to its card, in percent."""
    width, height, links = picture.width, picture.height, []
    for shape in picture.placed.shapes:
        if "removed" in shape.group:
            left, bottom, right, top = shape.area
            sides = {"left": left / width, "width": (right - left) / width}
            sides |= {"bottom": bottom / height, "height": (top - bottom) / height}
            links.append({"group": shape.group, "sides": sides})
    image = base64.b64encode(chart_bytes(picture.chart(), "svg")).decode()
    return {"image": image, "width": width, "height": height, "links": links}


def _card(graph: Graph, outline: Outline, group: Record, names: dict[str, str]) -> Record:
    """A box with its claims, its arrows in words, and its heads' measurements at its position."""
    stable = (graph.graph["evidence"].get("stable") or {}).get("heads", {})
    heads = [
        role | {"head": name, "removed": data.get("removed"), "stability": stable.get(name)}
        for name in group["members"]
        for data in [graph.nodes.get(name, {})]
        for role in data.get("roles", ())
        if role["at"] == group["at"]
    ]

    def ends(arrows: list[Record], end: str) -> str:
        return sentences.listed([f"{names[x[end]]} ({', '.join(x['kinds'])})" for x in arrows])

    inputs, readers = outline.into(group["id"]), outline.out_of(group["id"])
    joins = {"inputs": ends(inputs, "source"), "readers": ends(readers, "target")}
    return group | joins | {"heads": heads, "claims": claims.box_claims(graph, group)}
