"""The HTML report, in Chromium."""

import math
import re
import shutil

import numpy as np
import pytest
import torch

import torch_tpu
from tests.graph_maker import U8, GraphMaker
from tests.planned import HOSTILE_NAMES, planned_cnn, random_executable
from torch_tpu.diagnostics.comparison import Comparison, Layer
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.target import Target
from torch_tpu.lowering.planning import plan
from torch_tpu.program import Program

COLOURED_SHARE = """canvas => {
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    let coloured = 0;
    for (let i = 0; i < pixels.length; i += 4)
        coloured += Math.max(...pixels.slice(i, i + 3)) - Math.min(...pixels.slice(i, i + 3)) > 50;
    return 4 * coloured / pixels.length;
}"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a program's report, and afterwards demands that the page raised nothing and fetched nothing."""
    page, problems = browser.new_page(viewport={"width": 1200, "height": 1000}), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.endswith("report.html") or problems.append(request.url))

    def opened(program, **extras):
        page.goto(program.report(tmp_path / "report.html", **extras).as_uri())
        return page

    yield opened
    page.close()
    assert not problems


class Table:
    def __init__(self, names):
        self.names = names

    def _distributions(self):
        return ((name, np.linspace(-2, 2, 5), np.array([1, 49, 49, 1]), (-1.0, 0.9)) for name in self.names)


def comparison(names, decibels):
    layers = [
        Layer(name=name, cosine=0.99, euclidean=0.9, sqnr_db=db, kind="conv", precision="int8", source="")
        for name, db in zip(names, decibels, strict=True)
    ]
    return Comparison(layers, layers[:1], [])


def test_a_calibrated_model_fills_every_chart(show):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 3)).eval()
    compiled, x = torch.compile(model, backend="tpu"), torch.randn(1, 3, 16, 16)
    with torch_tpu.calibrate(compiled) as table:
        compiled(x)
    program = torch_tpu.export(compiled, x)
    page = show(program, comparison=torch_tpu.compare(compiled, x))
    assert [canvas.evaluate(COLOURED_SHARE) > 0.02 for canvas in page.locator("canvas").all()] == [True] * 4
    assert page.locator("figure").count() == len(table)
    page.hover("#errors", position={"x": 100, "y": 100})
    share = float(re.search(r"causes (.*)%", page.text_content("#tip"))[1])
    assert share == pytest.approx(100 * torch_tpu.compare(compiled, x).layers[0].share, rel=0.01)
    assert f"{program.stats.cycles:,}" in page.inner_text(".cards")


def test_names_stay_text(show):
    decibels = [40, math.inf, math.nan, -math.inf, -3, 20, 30, 0]
    extras = {"comparison": comparison(HOSTILE_NAMES, decibels), "table": Table(HOSTILE_NAMES)}
    page = show(Program(planned_cnn(HOSTILE_NAMES)), **extras)
    assert page.locator("#layers td:first-child").all_text_contents() == [*HOSTILE_NAMES]
    assert page.locator("figcaption").all_text_contents() == [*HOSTILE_NAMES]
    assert page.locator("figure .note").first.inner_text() == "-1 to 0.9, clips 2%"
    page.hover("#errors", position={"x": 100, "y": 60})
    assert page.text_content("#tip").startswith(f"{HOSTILE_NAMES[0]}\n40.0 dB")
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0) and "hacked" not in page.title()


def test_zooming_pointing_and_sorting(show):
    program = Program(planned_cnn())
    page = show(program)
    box = page.locator("#timeline").bounding_box()
    page.mouse.move(box["x"] + 85, box["y"] + 10)
    assert "load, command 0:" in page.text_content("#tip")
    page.mouse.down()
    page.mouse.move(box["x"] + 84 + (box["width"] - 92) / 2, box["y"] + 10)
    page.mouse.up()
    assert page.evaluate("view[1]") == pytest.approx(program.stats.cycles / 2, rel=0.01)
    page.click("#reset")
    assert page.evaluate("view") == [0, program.stats.cycles]
    page.click("#layers th:text-is('MACs')")
    assert page.inner_text("#layers td >> nth=0") == max(program.ops, key=lambda op: op.macs).name
    page.fill("#find-layer", "POOL")
    assert page.locator("#layers tbody tr:visible").count() == 1


def test_a_thousand_layers_stay_light(show, tmp_path):
    maker = GraphMaker(0)
    x = maker.input((1, 16), U8)
    for _ in range(1000):
        x = maker.conv(x, 16)
    program = Program(plan(maker.finish([x]), Target.preset("edge")))
    names = [op.name for op in program.ops]
    page = show(program, comparison=comparison(names, np.linspace(40, 10, 1000)), table=Table(names))
    assert page.locator("#layers tbody tr").count() == 1000 and page.locator("figure").count() < 50
    assert page.locator("tbody tr").count() == 1000 + program.stats.groups
    assert page.locator(":not(tr, td)").count() < 500 and (tmp_path / "report.html").stat().st_size < 1_500_000
    page.fill("#find-range", names[-1])
    assert page.locator("figcaption").all_text_contents() == names[-1:]


def test_loops_three_memories_and_no_commands(show):
    candidates = (random_executable(seed, levels=3) for seed in range(99))
    looped = next(e for e in candidates if any(op.kind == "scan" for op in e.ops))
    assert show(Program(looped)).locator("canvas.memory").count() == 3
    ports = planned_cnn().graph.inputs
    assert "0 layers" in show(Program(plan(Graph(ports, (), ports), looped.target))).inner_text("h1")


def test_other_objects_are_refused(tmp_path):
    for extras in ({"comparison": "x"}, {"table": {}}):
        with pytest.raises(TpuError, match="Pass"):
            Program(planned_cnn()).report(tmp_path / "report.html", **extras)
