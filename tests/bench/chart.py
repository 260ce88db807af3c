"""The drain rates as an SVG bar chart."""

from html import escape

LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, TOP = 290, 400, 28, 44


def bar_chart(title, rates):
    most = max(rates.values())
    parts = [f'<text x="12" y="26" font-weight="bold">{escape(title)}</text>']
    for number, (name, rate) in enumerate(sorted(rates.items(), key=lambda item: -item[1])):
        y, width = TOP + number * ROW_HEIGHT, BAR_WIDTH * rate / most
        colour = "#2563eb" if name.startswith("relay") else "#9ca3af"
        parts += [
            f'<text x="{LABEL_WIDTH - 8}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{y}" width="{width:.1f}" height="20" fill="{colour}"/>',
            f'<text x="{LABEL_WIDTH + width + 6:.1f}" y="{y + 15}">{rate:,.0f}</text>',
        ]
    size = f'width="{LABEL_WIDTH + BAR_WIDTH + 80}" height="{TOP + len(rates) * ROW_HEIGHT + 6}"'
    style = 'font-family="sans-serif" font-size="13" fill="#111827"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
