//! A bar chart of medians with their ranges, as SVG.

use crate::figures::Series;

const LEFT: f64 = 290.0;
const SPAN: f64 = 360.0;
const ROW: usize = 30;

/// The bar named `Stowage` is the one that stands out.
pub fn bars(title: &str, rows: &[(&str, &Series)]) -> String {
    let longest = rows.iter().map(|row| row.1.range().1).fold(0.0, f64::max);
    let (x, height) = (|seconds: f64| LEFT + SPAN * seconds / longest, 50 + ROW * rows.len());
    let mut svg = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" font-family="sans-serif">"#),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        format!(r#"<text x="12" y="24" font-size="14" font-weight="bold">{title}</text>"#),
    ];
    for (index, (name, series)) in rows.iter().enumerate() {
        let (top, median, (least, most)) = (42 + ROW * index, series.median(), series.range());
        let (middle, base, width) = (top + 10, top + 15, x(median) - LEFT);
        let (colour, least, most) = (if *name == "Stowage" { "#1f6feb" } else { "#b6bec7" }, x(least), x(most));
        svg.extend([
            format!(r#"<text x="{}" y="{base}" font-size="13" text-anchor="end">{name}</text>"#, LEFT - 10.0),
            format!(r#"<rect x="{LEFT}" y="{top}" width="{width:.0}" height="20" fill="{colour}"/>"#),
            format!(r#"<path d="M{least:.0} {middle}H{most:.0}" stroke="black"/>"#),
            format!(r#"<text x="{:.0}" y="{base}" font-size="13">{median:.1} s</text>"#, most + 8.0),
        ]);
    }
    svg.join("\n") + "\n</svg>\n"
}
