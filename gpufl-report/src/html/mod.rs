//! A report or a comparison as one HTML file that needs no network.
//!
//! `markup` writes the document's sections, which can be read with no script. The script, whose
//! sources are in the crate's `page` folder, adds the other views and draws them from `data`.

mod catalog;
mod data;
mod markup;
mod sources;
mod timeline;

use std::io::{self, Write};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flate2::Compression;
use flate2::write::GzEncoder;

pub use self::data::PageData;
use self::markup::Markup;
pub use self::sources::SourceFolder;
use crate::document::Document;
use crate::escape::html;

/// Whether this build has the script. Without it, a page has no use for [`PageData`].
pub const HAS_SCRIPT: bool = cfg!(feature = "page");
/// The most rows that a table opens to, unless more are asked for.
const MAX_ROWS: usize = 500;

const SCRIPT: &str = include_str!(concat!(env!("OUT_DIR"), "/page.js"));
const STYLE: &str = concat!(
    include_str!("../../page/src/document.css"),
    include_str!(concat!(env!("OUT_DIR"), "/page.css"))
);
/// Even if a name got through as markup, it could load nothing and send nothing.
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";
const NO_SCRIPT: &str =
    "<noscript><p>The timeline, the graphs and the details need JavaScript.</p></noscript>";
const NOT_BUILT: &str = "<p>This gpufl was built without the timeline, the graphs and the details. To get them, build it with <code>--features page</code>, which needs Node.js.</p>";

/// How many rows a page's tables should hold, if they show `rows` at first.
pub fn rows_to_hold(rows: usize) -> usize {
    if HAS_SCRIPT { rows.max(MAX_ROWS) } else { rows }
}

/// Tables show their first `rows` rows, and open to the rest.
pub fn render(
    document: &Document,
    headlines: &[(&str, String)],
    rows: usize,
    mut data: Option<PageData>,
) -> io::Result<String> {
    let (links, sections) = Markup::new(rows, data.as_mut()).sections(document);
    let tiles = String::from_iter(headlines.iter().map(|(name, value)| {
        let (name, value) = (html(name), html(value));
        format!(r#"<div class="tile">{name}<b>{value}</b></div>"#)
    }));
    let (title, subtitle) = (html(&document.title), html(&document.subtitle));
    let (notice, scripts) = match &data {
        Some(data) => (
            NO_SCRIPT,
            format!(
                "<script id=\"data\" type=\"text/plain\">{}</script>\n<script type=\"module\">{SCRIPT}</script>",
                pack(data)?
            ),
        ),
        None => (NOT_BUILT, String::new()),
    };
    Ok(format!(
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<link rel="icon" href="data:,">
<title>gpufl: {title}</title>
<style>{STYLE}</style>
</head>
<body>
<div id="app"></div>
<main id="summary">
<h1>{title}</h1>
<p>{subtitle}</p>{notice}
<div class="tiles">{tiles}</div>
<nav id="contents" aria-label="Sections">{links}</nav>
{sections}</main>
{scripts}
</body>
</html>
"#
    ))
}

/// Gzipped JSON in Base64, in which nothing can end the element that holds it.
fn pack(data: &PageData) -> io::Result<String> {
    let mut zipped = GzEncoder::new(Vec::new(), Compression::default());
    zipped.write_all(&serde_json::to_vec(data)?)?;
    Ok(STANDARD.encode(zipped.finish()?))
}
