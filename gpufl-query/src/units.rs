//! Numbers as people read them.

/// Three significant digits, or the whole number where it has more.
fn short(value: f64) -> String {
    let decimals = match value.abs() {
        size if size >= 99.95 => 0,
        size if size >= 9.995 => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

/// `value` in the largest of `units` that leaves it at least one. Each unit has its size.
fn scaled(value: f64, units: &[(f64, &str)]) -> String {
    match units
        .iter()
        .rev()
        .find(|(size, _)| value.abs() >= size * 0.9995)
    {
        Some((size, unit)) if *size > 1.0 => format!("{} {unit}", short(value / size)),
        _ => format!("{value:.0} {}", units[0].1),
    }
}

/// Nanoseconds, as `12.3 ms`.
pub fn duration(ns: f64) -> String {
    match ns.abs() {
        size if size >= 2.0 * 3.6e12 => format!("{} h", short(ns / 3.6e12)),
        size if size >= 6e11 => format!("{} min", short(ns / 6e10)),
        _ => scaled(ns, &[(1.0, "ns"), (1e3, "µs"), (1e6, "ms"), (1e9, "s")]),
    }
}

/// Bytes, as `1.50 GiB`.
pub fn bytes(bytes: f64) -> String {
    let size = |power| 1024f64.powi(power);
    let units = [
        (1.0, "B"),
        (size(1), "KiB"),
        (size(2), "MiB"),
        (size(3), "GiB"),
        (size(4), "TiB"),
    ];
    scaled(bytes, &units)
}

/// Bytes a second, as `25.1 GB/s`: links are rated in powers of ten.
pub fn bandwidth(rate: f64) -> String {
    scaled(
        rate,
        &[
            (1.0, "B/s"),
            (1e3, "kB/s"),
            (1e6, "MB/s"),
            (1e9, "GB/s"),
            (1e12, "TB/s"),
        ],
    )
}

/// Joules, as `3.20 kJ`.
pub fn energy(joules: f64) -> String {
    scaled(joules, &[(1.0, "J"), (1e3, "kJ"), (1e6, "MJ"), (1e9, "GJ")])
}

/// A whole number, as `1,234,567`.
pub fn count(count: f64) -> String {
    let digits = format!("{:.0}", count.abs());
    let mut out = String::from(if count <= -0.5 { "-" } else { "" });
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index) % 3 == 0 {
            out.push(',');
        }
        out.push(digit);
    }
    out
}

/// A count with its noun, as `1 kernel` or `2 kernels`.
pub fn counted(number: u64, noun: &str) -> String {
    let ending = match number {
        1 => "",
        _ if noun.ends_with(['s', 'h']) => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", count(number as f64))
}

/// A number that need not be whole, as `0.24` or `1,320`.
pub fn decimal(value: f64) -> String {
    match value.abs() {
        size if size >= 99.95 => count(value),
        size if size > 0.0 && size < 0.005 => "<0.01".into(),
        _ => short(value),
    }
}

/// A share of one, as `12.3%`.
pub fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.0005 {
        return "<0.1%".into();
    }
    format!("{:.1}%", share * 100.0)
}

/// A relative change, as `+12.3%`.
pub fn change(growth: f64) -> String {
    if growth.abs() < 0.0005 {
        "0.0%".into()
    } else {
        format!("{:+.1}%", growth * 100.0)
    }
}

/// `part / whole`, and zero where there is no whole.
pub fn share(part: u64, whole: u64) -> f64 {
    if whole == 0 {
        0.0
    } else {
        part as f64 / whole as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_take_the_unit_that_suits_them() {
        let times = [0.0, 999.0, 999_600.0, 12_345_678.0, -1500.0, 9e11, 1.08e13].map(duration);
        assert_eq!(
            times,
            [
                "0 ns",
                "999 ns",
                "1.00 ms",
                "12.3 ms",
                "-1.50 µs",
                "15.0 min",
                "3.00 h"
            ]
        );
        assert_eq!(bytes(1.5 * 1024.0 * 1024.0), "1.50 MiB");
        assert_eq!(
            [count(1_234_567.0), count(-1000.0)],
            ["1,234,567", "-1,000"]
        );
        assert_eq!(
            [percent(0.0), percent(1e-6), percent(0.5)],
            ["0.0%", "<0.1%", "50.0%"]
        );
        assert_eq!(
            [counted(1, "process"), counted(2, "process")],
            ["1 process", "2 processes"]
        );
    }
}
