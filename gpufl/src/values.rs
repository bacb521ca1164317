//! Parsers for the durations, sizes and addresses in flags and in the config file.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

/// A length of time, such as `90s` or `2d`.
pub fn duration(text: &str) -> Result<Duration, String> {
    gpufl_query::parse_length(text).map(|ns| Duration::from_nanos(ns.max(0) as u64))
}

/// A duration that is not zero.
pub fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "it must be longer than zero".into())
}

/// Bytes, from `500MB`, `10 GiB` or `1.5G`. Zero is refused: as a limit it would delete everything. So is a
/// bare number, since 10 could mean 10 GB.
pub fn size(text: &str) -> Result<u64, String> {
    if text.trim().parse::<f64>().is_ok() {
        return Err(format!(
            "{text:?} has no unit; write a size like 500MB or 10GiB"
        ));
    }
    let problem = || format!("{text:?} is not a size; write one like 500MB or 10GiB");
    let (number, unit) = text.trim().split_at(
        text.trim()
            .find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.trim().len()),
    );
    let unit = unit.trim().to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (base, prefix) = unit
        .strip_suffix('i')
        .filter(|prefix| !prefix.is_empty())
        .map_or((1000f64, unit), |prefix| (1024f64, prefix));
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|&known| known == prefix)
        .ok_or_else(problem)?;
    match (number.parse::<f64>().map_err(|_| problem())? * base.powi(power as i32)) as u64 {
        0 => Err(format!(
            "{text:?} would keep nothing; write a size like 500MB or 10GiB"
        )),
        bytes => Ok(bytes),
    }
}

/// A port on loopback, or an address with its port.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let port = text
        .trim_start_matches("localhost")
        .trim_start_matches(':')
        .parse::<u16>();
    port.map(|port| (Ipv4Addr::LOCALHOST, port).into())
        .or_else(|_| text.parse())
        .map_err(|_| format!("{text:?} is not an address; write a port, or one like 0.0.0.0:9464"))
}

/// Samples a second.
#[cfg(feature = "record")]
pub fn frequency(text: &str) -> Result<u32, String> {
    text.parse()
        .ok()
        .filter(|&hertz| hertz <= 1000)
        .ok_or_else(|| format!("{text:?} is not a frequency; give 0 to 1000 samples a second"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        assert_eq!(
            ["7B", "500MB", "10 GiB", "1.5g"].map(|text| size(text).unwrap()),
            [7, 500_000_000, 10 << 30, 1_500_000_000]
        );
        for text in ["", "7", "GB", "-1G", "1x", "1iB", "0", "0GB", "0.1"] {
            assert!(size(text).unwrap_err().contains("like 500MB"), "{text}");
        }
    }
}
