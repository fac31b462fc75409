"""Bars for each workload, each group on a linear scale of its own."""


def chart(table):
    parts, rows = [], max(map(len, table.values()))
    height = 40 + 20 * rows
    for at, (title, figures) in enumerate(table.items()):
        x, y = 15 + at % 2 * 430, 25 + at // 2 * height
        parts.append(f'<text x="{x}" y="{y}" font-weight="bold">{title}</text>')
        for place, (name, value) in enumerate(sorted(figures.items(), key=lambda pair: pair[1]), 1):
            width, line = max(1, 260 * value / max(figures.values())), y + 20 * place
            colour = "#2563eb" if name == "crewgraph" else "#b6bcc6"
            parts += [
                f'<text x="{x}" y="{line}">{name}</text>',
                f'<rect x="{x + 90}" y="{line - 12}" width="{width:.0f}" height="15" fill="{colour}"/>',
                f'<text x="{x + 96 + width:.0f}" y="{line}">{value:,.{2 * (value < 20)}f}</text>',
            ]
    size = f'width="870" height="{-(-len(table) // 2) * height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
