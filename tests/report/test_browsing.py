"""One report of two models on three device types, as a reader moves about in it."""

import xml.etree.ElementTree as ElementTree

import pytest
from PIL import Image, ImageStat

from tests.support.browser import browser, opened_tab  # noqa: F401
from tests.support.pages import lines, listed_trials, sweep, traces
from tests.support.rows import failed_row, make_row, make_store
from trtfleet.records.layers import Layer
from trtfleet.report import write_report

# ruff: noqa: F811

ODD = "big & wide #2/é=1"  # A name that an address and a file's name must both survive.
DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def reader(browser, tmp_path_factory):
    sizes, sparse = (1, 8, 128), {"sparsity": True}
    rows = [
        *(row for it in (("A100", 1), ("L4", 2), ("T4", 40)) for row in sweep(*it, sizes)),
        *(row for it in (("A100", 5), ("L4", 4)) for row in sweep(*it, sizes, model=ODD)),
        make_row("fp16", 8, 2.5, sparse, device_type="A100", accuracy_drop=1e-4, trial_id="sparse"),
        # To five digits this is 1.1150, which a second rounding would make 1.12.
        make_row("bf16", 2, 1.1149996, device_type="L4", trial_id="near-a-half"),
        *(failed_row(batch_size=n, error=f"needs {n}00 MiB") for n in (256, 512)),
    ]
    store = make_store(
        tmp_path_factory.mktemp("rows"), rows, max_accuracy_drop=0.01, max_latency_ms=30
    )
    for trial, precision in (("A100-fp16-128", "fp16"), ("A100-fp32-8", "fp32")):
        name = f"/a/long/path/to/a/layer/in/the/{precision}/engine"
        store.write_layers(trial, [Layer(name, precision=precision, time_ms=1.5)], {})
    with opened_tab(browser) as tab:
        tab.page.context.set_offline(True)
        tab.page.goto(address := write_report(store.folder).as_uri())
        yield tab, address


@pytest.fixture
def page(reader):
    """The page is loaded once, and each test begins at its plain view."""
    tab, address = reader
    tab.page.set_viewport_size(DESKTOP)
    tab.page.emulate_media(color_scheme="light")
    tab.page.goto(f"{address}#")
    yield tab.page
    assert tab.errors == tab.refused == []


def shown(page):
    """What the controls say, and what the plots and the table show."""
    controls = [page.input_value(it) for it in ("#model", "#device", "[name=batch_size]")]
    return (
        *controls,
        page.inner_text("#front .scope"),
        traces(page, "front")["the pick"]["x"],
        listed_trials(page),
    )


def test_it_opens_with_a_verdict_and_a_ranking_for_each_model(page):
    net, odd = page.locator(".verdict").all_inner_texts()
    assert "Use A100 with trt · fp16 · batch 128" in net and "Use L4 with" in odd
    assert "7,529 samples a second, against 2,000 on L4, or 3.76× as much" in net
    assert "batch 128 against batch 8" in net and "Nothing on T4" in net
    assert "differ" not in odd
    first, second, third = lines(page, "#model-1")
    assert first[:2] + first[3:] == [
        "1",
        "A100",
        "17.0 ms",
        "7,529/s",
        "90.0% 0.0 vs FP32",
        "0.0781 mJ at 7,529/s",
    ]
    assert second[:2] == ["2", "L4"] and third[:2] == ["–", "T4"]
    assert "Its latency_ms of 45.0 misses max_latency_ms = 30" in third[2]


def test_the_cards_are_folded_until_a_line_leads_to_one(page):
    cards = page.locator(".answer")
    assert cards.count() == 5 and page.locator(".answer:visible").count() == 0
    page.click("#model-2 a:text-is('A100')")
    card = page.locator(f".answer[data-trial='{ODD}-A100-fp16-8']")
    assert 0 <= card.bounding_box()["y"] < DESKTOP["height"]
    assert "3.00× ± 0.09 the throughput of the baseline, trt · fp32 · batch 8" in card.inner_text()


def test_a_gain_is_over_the_baseline_at_the_same_batch_size(page):
    """At batch 128 FP32 misses the limit on latency, and its batch 8 would make this 5.65×."""
    gain = page.text_content("[data-trial=A100-fp16-128] .gain")
    assert "3.00× ± 0.09 the throughput of the baseline, trt · fp32 · batch 128" in gain


def test_the_plots_across_devices_hold_only_what_meets_the_targets(page):
    assert page.locator("#devices .annotation-text").all_text_contents() == [
        "A100",
        "fp16: 7,529 · batch 128 · 90.0%",
        "fp16 sparse: 3,200 · batch 8 · 90.0%",
        "fp32: 1,333 · batch 8 · 90.0%",
        "L4",
        "fp16: 2,000 · batch 8 · 90.0%",
        "bf16: 1,794 · batch 2 · 90.0%",
        "fp32: 667 · batch 8 · 90.0%",
        "T4: nothing meets the targets",
    ]
    energy = traces(page, "efficiency")
    assert list(energy) == ["A100 · fp16", "L4 · fp16", "the pick"]
    assert energy["the pick"] == {"x": [7529.41, 2000], "y": [0.078125, 0.625]}
    assert traces(page, "throughput")["fp16 sparse"] == {"x": [8], "y": [3200]}


def test_a_requests_p99_grows_from_one_batchs_time_to_saturation(page):
    curve = traces(page, "load")["L4 · fp16"]
    assert 2.25 <= curve["y"][0] < 2 * 2.25 and curve["y"] == sorted(curve["y"])
    assert curve["x"][-1] == pytest.approx(2000, rel=0.02) and curve["y"][-1] > 10 * curve["y"][0]
    assert "A100, L4: simulated from measured rows, without copies" in page.inner_text("#load")


def test_back_forward_and_a_link_all_show_the_view_of_their_address(page):
    views = [shown(page)]
    page.select_option("#model", ODD)
    views.append(shown(page))
    assert views[-1][:5] == (ODD, "A100", "", f"{ODD} on A100", [10])
    page.select_option("#device", "L4")
    views.append(shown(page))
    assert views[-1][:5] == (ODD, "L4", "", f"{ODD} on L4", [8])
    page.locator("[name=batch_size]").press_sequentially("128")
    views.append(shown(page))
    assert len(views[-1][5]) == 15
    page.click("nav >> text=Failures")
    link = page.url

    page.goto("about:blank")  # Coming back, a browser would fill the controls in by itself.
    page.go_back()
    assert shown(page) == views[3]
    for view in reversed(views):
        page.go_back()
        assert shown(page) == view
    page.go_forward()
    assert shown(page) == views[1]

    other = page.context.new_page()
    other.goto(link)
    assert shown(other) == views[3] and abs(other.locator("#failures").bounding_box()["y"]) < 40
    other.close()


def test_the_engine_of_the_layers_and_the_order_of_the_table_are_in_the_address(page):
    page.select_option("#profile", "A100-fp32-8")
    for _ in range(2):
        page.click("#table th:has-text('Latency')")
    link = page.url
    page.goto(link.partition("#")[0] + "#model=gone&device=gone&sort=gone")
    assert list(traces(page, "layers")) == ["fp16"] and listed_trials(page)[0] == "A100-fp16-128"
    page.goto(link)
    assert list(traces(page, "layers")) == ["fp32"] and listed_trials(page)[0] == "T4-fp32-128"


def test_the_table_filters_by_column(page):
    page.select_option("[name=model]", "net")
    page.select_option("[name=device_type]", "L4")
    page.select_option("[name=precision]", "int8")
    for typed, sizes in {
        "8": [8],
        "1": [1],
        ">1": [128, 8],
        "<= 8": [8, 1],
        "2..200": [128, 8],
    }.items():
        page.fill("[name=batch_size]", typed)
        assert listed_trials(page) == [f"L4-int8-{size}" for size in sizes]
    page.fill("[name=batch_size]", "eight")
    assert "Batch is not filtered" in page.inner_text("#misfit") and len(listed_trials(page)) == 3
    page.click("#clear")
    page.fill("[name=throughput_per_s]", "7,529")
    assert listed_trials(page) == ["A100-fp16-128", "L4-int8-128"] and page.is_hidden("#misfit")


def test_failures_name_their_configurations(page):
    assert page.locator(".failure b").all_inner_texts() == ["2 × build_failed"]
    named = [text.partition(" trial ")[0] for text in page.locator(".failure li").all_inner_texts()]
    assert named == [f"net · trt · fp16 · batch {size} on T4" for size in (256, 512)]
    page.select_option("[name=notes]", "build_failed")
    assert len(listed_trials(page)) == 2


def test_a_figure_is_rounded_once_and_the_same_everywhere(page):
    table = {line[-1]: line for line in lines(page, "#table")}
    assert "1.11" in table["near-a-half"]
    assert "1.12" in table["A100-fp16-1"]  # 1.125, which the browser's own rounding makes 1.13.
    assert not any(zero in page.text_content("#answer") for zero in ("-0.0 ", "−0.0 ", "+0.0 "))


def test_on_a_phone_nothing_is_wider_than_the_screen_and_plots_keep_their_room(page):
    page.set_viewport_size(PHONE)
    page.evaluate("document.querySelectorAll('details').forEach(it => it.open = true)")
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    for plot in page.locator("figure:not(.empty) .plot").all():
        frame, area = plot.bounding_box(), plot.locator(".nsewdrag").bounding_box()
        assert area["width"] > 0.5 * PHONE["width"] and area["height"] > 80
        boxes = "texts => texts.map(text => text.getBoundingClientRect().toJSON())"
        for box in plot.locator(".legendtext, .annotation-text, .xtitle").evaluate_all(boxes):
            assert frame["x"] - 1 <= box["left"] and box["right"] <= frame["x"] + frame["width"] + 1
    page.evaluate("document.querySelectorAll('details').forEach(it => it.open = false)")


def test_the_page_and_its_plots_follow_the_dark_theme(page, tmp_path):
    def brightness(place):
        page.locator(place).screenshot(path=tmp_path / "seen.png")
        return ImageStat.Stat(Image.open(tmp_path / "seen.png").convert("L")).median[0]

    assert brightness("#front") > 200
    page.emulate_media(color_scheme="dark")
    ink = "getComputedStyle(document.querySelector('#front .xtitle')).fill"
    page.wait_for_function(f"() => {ink} === getComputedStyle(document.body).color")
    assert brightness("#front") < 60 and brightness("#model-1") < 60


def test_a_saved_plot_says_what_it_is_of(page, tmp_path):
    page.select_option("#model", ODD)
    for extension in ("png", "svg"):
        with page.expect_download() as download:
            page.click(f"#front [data-format={extension}]")
        assert (
            download.value.suggested_filename
            == f"trtfleet-front-big-wide-2-é-1-on-A100.{extension}"
        )
        download.value.save_as(tmp_path / f"plot.{extension}")
    assert Image.open(tmp_path / "plot.png").width == 2000
    texts = set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert {"Latency against accuracy", f"{ODD} on A100", "Latency of one batch (ms)"} <= texts
