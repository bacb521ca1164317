//! Names come from the profiled program, so each output escapes them to keep them inert.

use std::borrow::Cow;
use std::fmt::Write;
use std::io;

use serde::Serialize;

/// Characters that move the cursor, break the line, reorder what follows or are not valid XML.
fn is_unsafe_char(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// `text` on one line, with control characters spelled out, as `\n` or `\x1b`.
pub fn plain(text: &str) -> Cow<'_, str> {
    if !text.chars().any(is_unsafe_char) {
        return Cow::Borrowed(text);
    }
    let mut out = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        let _ = match c {
            '\n' => out.write_str("\\n"),
            '\r' => out.write_str("\\r"),
            '\t' => out.write_str("\\t"),
            c if is_unsafe_char(c) && (c as u32) < 0x100 => write!(out, "\\x{:02x}", c as u32),
            c if is_unsafe_char(c) => write!(out, "\\u{:04x}", c as u32),
            c => out.write_char(c),
        };
    }
    Cow::Owned(out)
}

/// One frame of a folded line. The format has no escapes, so `;` becomes its full-width twin.
pub fn folded(text: &str) -> String {
    let mut text = plain(text).trim().replace(';', "\u{ff1b}");
    // Readers take a last word that is a number for a second value, and `# ` for a comment.
    if let Some(at) = text.rfind(' ')
        && text[at + 1..]
            .chars()
            .all(|c| c.is_ascii_digit() || c == '.')
    {
        text.replace_range(at..=at, "\u{a0}");
    }
    match text.strip_prefix("# ") {
        Some(rest) => format!("#\u{a0}{rest}"),
        None if text.is_empty() => "[unnamed]".into(),
        None => text,
    }
}

/// Serialized JSON, with escapes for the control characters that JSON itself lets through.
pub fn json(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        let _ = if c > '~' && is_unsafe_char(c) {
            write!(out, "\\u{:04x}", c as u32)
        } else {
            out.write_char(c)
        };
    }
    out
}

/// `value` as indented JSON, with the same escapes.
pub fn pretty_json(value: &impl Serialize) -> io::Result<String> {
    Ok(json(&serde_json::to_string_pretty(value)?) + "\n")
}

/// One word of a command that a user may paste into a shell.
pub fn shell(text: &str) -> String {
    if text
        .chars()
        .all(|c| c.is_alphanumeric() || "/._-+:,=@%".contains(c))
    {
        return text.into();
    }
    format!("'{}'", plain(text).replace('\'', r"'\''"))
}

/// Text for an HTML element or a quoted attribute.
pub fn html(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in plain(text).chars() {
        match c {
            '&' => out.push_str("&amp;"),
            '<' => out.push_str("&lt;"),
            '>' => out.push_str("&gt;"),
            '"' => out.push_str("&quot;"),
            '\'' => out.push_str("&#39;"),
            c => out.push(c),
        }
    }
    out
}

/// Text for a Markdown paragraph or table cell.
pub fn markdown(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut previous = ' ';
    let text = plain(text);
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        // An underscore inside a word is never emphasis, and kernel names are full of them.
        let inside_word =
            previous.is_alphanumeric() && chars.peek().is_some_and(|next| next.is_alphanumeric());
        match c {
            '<' => out.push_str("&lt;"),
            '>' => out.push_str("&gt;"),
            '&' => out.push_str("&amp;"),
            '_' if inside_word => out.push(c),
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' => out.extend(['\\', c]),
            c => out.push(c),
        }
        previous = c;
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(plain("a\x1b[2Jb\n\u{202e}\u{9b}"), r"a\x1b[2Jb\n\u202e\x9b");
    }

    #[test]
    fn markup_is_inert() {
        assert_eq!(html("<b a='1'>&"), "&lt;b a=&#39;1&#39;&gt;&amp;");
        assert_eq!(
            markdown("a|b_c _d_ [e](f) <g>"),
            r"a\|b_c \_d\_ \[e\](f) &lt;g&gt;"
        );
        assert_eq!(folded("a;b\n"), "a；b\\n");
        assert_eq!(folded("# step 5"), "#\u{a0}step\u{a0}5");
    }
}
