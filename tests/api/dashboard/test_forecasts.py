"""A long table, from its refusal to the plot of its forecasts."""

from playwright.sync_api import expect

from tests.api.dashboard.browsing import button, card, drafted, drop, edit_json, opened_job, visit
from tests.series import BY_SHOP, csv, linear, sales


def test_a_long_table_is_cut_into_windows_and_its_forecasts_are_plotted(page, project):
    table = sales(300, shops=["<b>north</b>", "south"])
    visit(page, "/")

    drop(page.locator("h1"), {"model.onnx": linear({"past": [6, 3]}, [2]).SerializeToString(), "sales.csv": csv(table)})
    page.get_by_label("Column to predict").select_option(label="sales")
    button(page, "Cut the table into windows").click()
    assert drafted(page)["window"] == BY_SHOP
    edit_json(page, compile="off")
    expect(card(page, "Plan")).to_contain_text("6 steps to predict the next 2, by day, for each shop")
    button(page, "Train").click()

    assert project.wait(opened_job(page))["status"] == "succeeded"
    expect(page.get_by_role("region", name="Before and after")).to_contain_text("by repeating the last value")
    expect(card(page, "Forecasts").locator("figcaption")).to_have_text(["sales of <b>north</b>", "sales of south"])
    expect(card(page, "Forecasts").locator(".place").first).to_have_text(table.day.iloc[-1])
