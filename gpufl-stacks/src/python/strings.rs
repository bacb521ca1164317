//! The characters of a `str`.

/// Decodes characters of `kind` bytes each: 1, 2 or 4. A lone surrogate, as in a file name that is
/// not UTF-8, becomes U+FFFD, and so does the whole text if `kind` is anything else.
pub fn decode_string(kind: u8, data: &[u8]) -> String {
    if !matches!(kind, 1 | 2 | 4) {
        return char::REPLACEMENT_CHARACTER.into();
    }
    let decode = |unit: &[u8]| {
        let code = unit
            .iter()
            .rfold(0, |code, &byte| code << 8 | u32::from(byte));
        char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
    };
    data.chunks_exact(kind.into()).map(decode).collect()
}
