"""Finding and reading the parts of the page."""

from playwright.sync_api import expect

MARKUP = '</script><!-- <img src="x" onerror="document.title=1"><b>bold</b>'
# Gives the share of the plot's height, from its bottom, at which a column of pixels has a strong colour.
_INK = """(plot, across) => {
  const [canvas, over] = [plot.querySelector("canvas"), plot.querySelector(".u-over")];
  const [x, height] = [over.offsetLeft + across * over.offsetWidth, over.offsetHeight];
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const { data } = copy.getImageData(x, over.offsetTop, 1, height);
  const isInk = (y) => data[4 * y + 3] > 200 && Math.abs(data[4 * y] - data[4 * y + 2]) > 80;
  const y = [...Array(height).keys()].find(isInk);
  return y === undefined ? null : 1 - y / height;
}"""


def chart(page, key):
    return page.locator(f"[data-chart='{key}']")


def plot(page, key):
    """A chart is drawn only once it is near the screen."""
    (found := chart(page, key).locator(".plot")).scroll_into_view_if_needed()
    expect(found.locator("canvas")).to_be_visible()
    return found


def chart_keys(page):
    plot(page, "time")
    return set(page.locator("[data-chart]").evaluate_all("all => all.map(each => each.dataset.chart)"))


def line_height(page, key, across):
    """This is None where no line is drawn."""
    return plot(page, key).evaluate(_INK, across)


def point_at(page, key, across, up=0.5):
    box = plot(page, key).locator(".u-over").bounding_box()
    return box["x"] + across * (box["width"] - 1), box["y"] + (1 - up) * box["height"]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def open_tab(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def column(page, title):
    place = page.locator(".run-table th").all_inner_texts().index(title)
    return page.locator(f".run-table td:nth-child({place + 1})")


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
