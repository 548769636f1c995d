"""The HTML report, in Chromium."""

import math
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import torch_tpu
from tests.graph_maker import U8, GraphMaker
from tests.harness import small_cnn, tpu
from tests.planned import HOSTILE_NAMES, planned_cnn, random_executable
from torch_tpu.diagnostics.comparison import Comparison, Layer
from torch_tpu.ir.errors import TpuError
from torch_tpu.ir.graph import Graph
from torch_tpu.ir.target import Target
from torch_tpu.lowering.planning import plan
from torch_tpu.program import Program
from torch_tpu.quant.calibration.contents import Contents, Entry, Widening
from torch_tpu.quant.calibration.histogram import HALF, Histogram
from torch_tpu.quant.calibration.observer import Observation
from torch_tpu.quant.calibration.ranges import Range

# How many pixels of a canvas have the colour of trouble.
RED = """canvas => {
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    let red = 0;
    for (let i = 0; i < pixels.length; i += 4) red += pixels[i] > 150 && pixels[i + 1] < 60 && pixels[i + 2] < 60;
    return red;
}"""
# The colour of each visible text and of each key's mark, with what lies behind it and the contrast that it needs.
COLOURS = """() => [...document.querySelectorAll("body *")].filter(e => e.checkVisibility()).flatMap(element => {
    let behind = element;
    while (getComputedStyle(behind).backgroundColor.startsWith("rgba")) behind = behind.parentElement;
    const ground = getComputedStyle(behind).backgroundColor;
    const hasText = [...element.childNodes].some(node => node.nodeType === Node.TEXT_NODE && node.data.trim());
    const mark = element.matches(".key") ? [[getComputedStyle(element, "::before").backgroundColor, ground, 3]] : [];
    return hasText ? [[getComputedStyle(element).color, ground, 4.5], ...mark] : mark;
})"""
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
    page.on("console", lambda message: "willReadFrequently" in message.text or problems.append(message.text))
    page.on("request", lambda request: request.url.endswith("report.html") or problems.append(request.url))

    def opened(program, **extras):
        page.goto(program.report(tmp_path / "report.html", **extras).as_uri())
        return page

    yield opened
    page.close()
    assert not problems


def table_of(names, widenings=()):
    """Each tensor has one value in a hundred past either end of its range."""
    counts = np.zeros(2 * HALF, np.int64)
    counts[HALF - 2 : HALF + 2] = 1, 49, 49, 1
    entry = Entry(Range(-1.0, 0.9, 1.0), Observation(-2.0, 2.0, Histogram(0, counts, 0)))
    return torch_tpu.CalibrationTable(Contents(dict.fromkeys(names, entry), "auto", widenings=widenings))


def comparison(names, decibels):
    layers = [
        Layer(name=name, cosine=0.99, euclidean=0.9, sqnr_db=db, kind="conv", precision="int8", source="")
        for name, db in zip(names, decibels, strict=True)
    ]
    return Comparison(layers, layers[:1], [])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block, self.head = small_cnn().children()

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.relu(x + self.block(x)).mean((2, 3)))


def exported(scale):
    """Calibrated on images times `scale`, and compared on a plain one."""
    torch.manual_seed(0)
    images = torch.randn(9, 3, 24, 24)
    compiled = tpu(Net().eval(), target=Target.preset("tiny").with_local_memory("8 KiB"))
    with torch_tpu.calibrate(compiled) as table:
        compiled(scale * images[1:])
    program, found = torch_tpu.export(compiled, images[:1]), torch_tpu.compare(compiled, images[:1])
    return SimpleNamespace(program=program, comparison=found, table=table)


@pytest.fixture(scope="module")
def clipped():
    return exported(0.15)


@pytest.fixture(scope="module")
def healthy():
    return exported(1.0)


def column(page, section, heading):
    place = page.locator(f"{section} th").all_text_contents().index(heading) + 1
    return page.locator(f"{section} tbody td:nth-child({place})").all_text_contents()


def numbers(cells):
    return [int(cell.replace(",", "")) for cell in cells]


def pictures(page):
    return page.locator("canvas").evaluate_all("all => all.map(canvas => canvas.toDataURL())")


def test_a_clipped_model_is_told_what_went_wrong_where_and_what_to_do(show, clipped):
    page = show(clipped.program, comparison=clipped.comparison)
    text, share = page.inner_text("#verdict.bad"), clipped.comparison.layers[0].clipped
    assert "x lies outside its calibrated range" in text and f"{share:.1%} of its values are clipped" in text
    assert share > 0.4 and re.search(r"read by stem\.0 conv, int8, test_report\.py:\d+", text)
    assert "torch_tpu.calibrate(compiled)" in page.inner_text("#remedy")
    first = page.locator("figure").first
    assert re.fullmatch(rf"x\n.*clips {share:.1%} of this input, 0[.\d]*% of calibration", first.inner_text())
    assert first.locator("path.seen, path.here").count() == 2
    assert page.locator("figure.bad").count() == 1 and page.locator("#errors").evaluate(RED) > 100
    assert "input_0" not in page.inner_text("body") and "input_0" not in page.evaluate("data.names")


def test_a_healthy_model_is_told_so_and_nothing_is_red(show, healthy):
    page = show(healthy.program, comparison=healthy.comparison)
    assert "The result is good" in page.inner_text("#verdict.good") and not page.locator(".bad, #remedy").count()
    assert [canvas.evaluate(RED) for canvas in page.locator("canvas").all()] == [0] * 4
    assert [canvas.evaluate(COLOURED_SHARE) > 0.02 for canvas in page.locator("canvas").all()] == [True] * 4
    assert page.inner_text("h1") == "Net: 5 layers on tiny" and page.title().startswith("Net")
    names = ["x", "stem.0", "block.0", "add", "mean", "head"]
    assert column(page, "#layers", "Layer") == page.locator("figcaption").all_text_contents() == names
    assert sorted(page.evaluate("data.names")) == sorted(names)
    page.hover("#errors", position={"x": 100, "y": 100})
    share = float(re.search(r"causes (.*)%", page.text_content("#tip"))[1])
    assert share == pytest.approx(100 * healthy.comparison.layers[0].share, rel=0.01)
    for term in ("roofline .* the least", "Arena\n.*\nthe part of ddr", "euclidean, which is a similarity"):
        assert re.search(term, page.inner_text("main"))


def test_a_loaded_program_asks_for_the_model_and_names_its_histograms(show, healthy, tmp_path):
    healthy.program.save(tmp_path / "net.tpu")
    page = show(torch_tpu.load(tmp_path / "net.tpu"), table=healthy.table)
    assert page.inner_text("h1").startswith("net.tpu") and not page.locator("#errors").count()
    assert re.search(r"(?s)needs the model.*torch-tpu report MODEL --samples", page.inner_text("#verdict"))
    assert page.locator("figcaption").all_text_contents() == ["x", "stem.0", "block.0", "add", "mean", "head"]


def test_what_calibration_widened_is_listed_with_its_reason(show):
    program = Program(planned_cnn())
    names = [op.name for op in program.ops]
    page = show(program, table=table_of(names, (Widening(names[1], True, 16, 0.625),)))
    assert f"{names[1]}\tweights\t16\t62.5% of the output's error" in page.locator("#widened tbody tr").inner_text()
    assert "widened nothing" in show(program, table=table_of(names)).inner_text("#widened")


class DelayLine(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(64, 32, 5)
        self.register_buffer("past", torch.zeros(1, 64, 4))

    def forward(self, frame):
        window = torch.cat([self.past, frame], 2)
        self.past = window[..., 1:]
        return self.conv(window)


def test_a_stateful_model_is_judged_and_its_state_holds_memory_for_the_whole_run(show):
    model, frames = DelayLine().eval(), torch.randn(24, 1, 64, 1)
    with torch.no_grad():
        with torch_tpu.calibrate(compiled := tpu(model, target="mcu")):
            list(map(compiled, frames))
        list(map(compiled, frames[:4]))
    program, past = torch_tpu.export(compiled, frames[4]), model.past.clone()
    assert "past" in [layer.name for layer in torch_tpu.compare(compiled, frames[4]).layers]
    page = show(program)
    assert "The result is good" in page.inner_text("#verdict") and torch.equal(model.past, past)
    name, shape, *_, nbytes = page.locator("#states tbody td").all_text_contents()
    assert (name, shape) == ("past", "1x64x4") and f"past\tstate\t{nbytes}" in page.locator(".use").last.inner_text()
    (held,) = (buffer for buffer in page.evaluate("data.memories.at(-1).buffers") if buffer[1] == "state")
    assert held[4:6] == [0, program.stats.cycles]
    assert re.match(r"The run is bound by l3 DMA\. Compute is busy .* waiting for weights", page.inner_text("#bound"))
    page.click("#states tbody tr")
    assert page.text_content("#layers tr[aria-current] td") == page.text_content("[aria-current] figcaption") == "past"


def test_cycles_and_bytes_add_up(show, healthy):
    page, stats = show(healthy.program, comparison=healthy.comparison), healthy.program.stats
    cycles = dict(zip(column(page, "#layers", "Layer"), numbers(column(page, "#layers", "Cycles")), strict=True))
    groups = numbers(column(page, "#groups", "Cycles"))
    assert groups == [sum(map(cycles.get, names.split(", "))) for names in column(page, "#groups", "Layers")]
    assert sum(groups) == sum(cycles.values()) == stats.cycles
    busy = {
        name: float(x)
        for name, x in re.findall(r"(Compute|\w+ DMA)(?: is busy)? for ([\d.]+)%", page.inner_text("#bound"))
    }
    assert f"bound by {max(busy, key=busy.get)}".lower() in page.inner_text("#bound").lower() and len(busy) == 3
    assert column(page, "#layers", "Bound by")[::4] == ["", "compute"]
    for use, highest in zip(page.locator(".use").all(), (stats.local_peak_bytes, stats.arena_bytes), strict=True):
        *live, peak = numbers(use.locator("td:last-child").all_text_contents())
        assert 0 < sum(live) == peak <= highest and "Highest address" in use.inner_text()


def test_a_layer_that_is_selected_in_any_view_is_selected_in_all(show, healthy):
    page = show(healthy.program, comparison=healthy.comparison)
    plain = pictures(page)
    for view in ("#layers tbody tr", "figure", "#errors", "#timeline", "canvas.memory", ".use tbody tr"):
        page.locator(view).first.focus()
        page.keyboard.press("Enter" if view.endswith("tr") else "Home")
        name = page.inner_text("#chosen strong")
        assert page.text_content("#layers tr[aria-current] td") == name
        assert page.text_content("figure[aria-current] figcaption") == name
        assert all(now != before for now, before in zip(pictures(page), plain, strict=True))
        page.keyboard.press("Escape")
        assert not page.locator("[aria-current]").count()
    page.click("#errors", position={"x": 600, "y": 100})
    assert page.text_content("#layers tr[aria-current] td") == "block.0"
    assert "block.0" in page.text_content("#groups tr[aria-current]")


def test_the_keyboard_sorts_zooms_and_reads_each_chart(show, healthy):
    page, cycles = show(healthy.program, comparison=healthy.comparison), healthy.program.stats.cycles

    def tip(chart, *keys):
        page.locator(chart).first.focus()
        for key in keys:
            page.keyboard.press(key)
        return page.inner_text("#tip")

    assert tip("#errors", "Home", "ArrowRight").startswith(f"stem.0\n{healthy.comparison.layers[1].sqnr_db:.1f} dB")
    assert re.search(r"% of this input, .*% of calibration", tip("figure", "Home", "PageDown"))
    assert re.match(r"head\n.* at 0x.*\n.* in use at cycle", tip("canvas.memory", "End"))
    assert tip("#timeline", "Home", "ArrowDown", "ArrowDown", "End").startswith("head\ncompute")
    tip("#timeline", "+", "+")
    assert page.evaluate("view") == [0.75 * cycles, cycles]
    tip("#timeline", "Shift+ArrowLeft", "-")
    assert page.evaluate("view") == [0.5 * cycles, cycles]
    tip("#timeline", "0")
    assert page.evaluate("view") == [0, cycles]
    tip("#layers th:text-is('Cycles')", "Enter")
    assert (found := numbers(column(page, "#layers", "Cycles"))) == sorted(found, reverse=True)


def test_filters_trim_spaces_and_say_when_nothing_matches(show, healthy):
    page = show(healthy.program, comparison=healthy.comparison)
    for field, section, items in (("#find-layer", "#layers", "tbody tr"), ("#find-range", "#ranges", "figure")):
        page.fill(field, " Block.0 ")
        assert page.locator(f"{section} {items}:visible").count() == 1
        assert not page.text_content(f"{section} > [role=status]")
        page.fill(field, "nope")
        assert "No layer's name has “nope”" in page.inner_text(section)


def luminance(colour):
    levels = np.array(re.findall(r"\d+", colour), float) / 255
    return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_a_narrow_page_fits_and_its_contrast_meets_wcag_aa(show, clipped, theme):
    page = show(clipped.program, comparison=clipped.comparison)
    page.set_viewport_size({"width": 700, "height": 4000})
    page.emulate_media(color_scheme=theme)
    page.click("#verdict button")
    assert page.locator("html, .scroll").evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)")
    for ink, ground, needed in set(map(tuple, page.evaluate(COLOURS))):
        darker, lighter = sorted(map(luminance, (ink, ground)))
        assert (lighter + 0.05) / (darker + 0.05) >= needed, (ink, ground)


def test_names_stay_text(show):
    decibels = [40, math.inf, math.nan, -math.inf, -3, 20, 30, 0]
    extras = {"comparison": comparison(HOSTILE_NAMES, decibels), "table": table_of(HOSTILE_NAMES)}
    page = show(Program(planned_cnn(HOSTILE_NAMES)), **extras)
    assert page.locator("#layers td:first-child").all_text_contents() == [*HOSTILE_NAMES]
    assert page.locator("figcaption").all_text_contents() == [*HOSTILE_NAMES]
    assert page.locator("figure .note").first.inner_text() == "-1 to 0.9, clips 2% of calibration"
    page.hover("#errors", position={"x": 100, "y": 60})
    assert page.text_content("#tip").startswith(f"{HOSTILE_NAMES[0]}\n40.0 dB")
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0) and "hacked" not in page.title()


def test_zooming_pointing_and_sorting(show):
    program = Program(planned_cnn())
    page = show(program)
    page.locator("#timeline").scroll_into_view_if_needed()
    box = page.locator("#timeline").bounding_box()
    page.mouse.move(box["x"] + 85, box["y"] + 10)
    assert "load of weights, command 0:" in page.text_content("#tip")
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


def test_two_thousand_layers_stay_light(show, tmp_path):
    maker = GraphMaker(0)
    x = maker.input((1, 16), U8)
    for _ in range(2000):
        x = maker.conv(x, 16)
    program = Program(plan(maker.finish([x]), Target.preset("edge")))
    names = [op.name for op in program.ops]
    page = show(program, comparison=comparison(names, np.linspace(40, 10, 2000)), table=table_of(names))
    assert page.locator("#layers tbody tr").count() == 2000 and page.locator("figure").count() < 50
    assert page.locator(":not(tr, td)").count() < 500 and (tmp_path / "report.html").stat().st_size < 3_000_000
    page.locator("#errors").press("End")
    assert page.text_content("figure[aria-current] figcaption") == names[-1]
    assert page.inner_text("#layers tr[aria-current] td") == names[-1]
    assert page.locator("#layers tbody tr:visible").count() == 200
    page.click("#layers .pager button")
    assert page.inner_text("#layers .pager span") == "Rows 1,601 to 1,800 of 2,000"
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
