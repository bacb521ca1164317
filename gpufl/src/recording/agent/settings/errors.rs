//! Describes a fault in the config file by its line and key. The value may be a secret, so it is
//! left out.

use toml::de::DeTable;

/// Serde's messages that quote the value, and then say what was expected.
const QUOTING: [&str; 3] = ["invalid type", "invalid value", "unknown variant"];

pub fn describe(text: &str, error: &toml::de::Error) -> String {
    let offset = error.span().map_or(0, |span| span.start);
    let index = text.get(..offset).unwrap_or_default().matches('\n').count();
    let line = text.lines().nth(index).unwrap_or_default();
    let key = match DeTable::parse(text) {
        Ok(table) => key_at(table.get_ref(), offset),
        Err(_) => leading_key(line),
    };
    let key = key.map(|key| format!("{key}: ")).unwrap_or_default();
    format!(
        "line {}: {key}{}",
        index + 1,
        without_value(error.message())
    )
}

fn without_value(message: &str) -> &str {
    if QUOTING.iter().any(|start| message.starts_with(start)) {
        let expected = message
            .rfind(", expected ")
            .map(|comma| &message[comma + ", ".len()..]);
        return expected.unwrap_or("it is not valid");
    }
    message
}

/// The dotted path of the innermost key that has `offset` in its name or its value.
fn key_at(table: &DeTable, offset: usize) -> Option<String> {
    table.iter().find_map(|(key, value)| {
        let name = key.get_ref();
        let inner = value
            .get_ref()
            .as_table()
            .and_then(|table| key_at(table, offset));
        let is_here = key.span().contains(&offset) || value.span().contains(&offset);
        (inner.map(|inner| format!("{name}.{inner}"))).or_else(|| is_here.then(|| name.to_string()))
    })
}

/// The key of a line that is not valid TOML. The line may be a pasted secret, so the key is given
/// only if it looks like one of ours.
fn leading_key(line: &str) -> Option<String> {
    let key = line.split_once('=')?.0.trim();
    let is_plain = key
        .chars()
        .all(|c| c.is_ascii_lowercase() || "_.".contains(c));
    (is_plain && !key.is_empty()).then(|| key.into())
}
