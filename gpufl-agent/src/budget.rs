//! How much gpufl may slow a job down.

use std::str::FromStr;

use gpufl_abi::control::DEFAULT_BUDGET_PPM;

/// How much tracing may slow a job down. It parses from `off` or a percentage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// Every call is traced, whatever other agents ask for.
    Off,
    /// In millionths of a job's run time.
    Ppm(u64),
}

impl Default for Budget {
    fn default() -> Self {
        Self::Ppm(DEFAULT_BUDGET_PPM)
    }
}

impl Budget {
    /// As a part of a job's run time.
    pub(crate) fn share(self) -> Option<f64> {
        match self {
            Self::Off => None,
            Self::Ppm(ppm) => Some(ppm as f64 / 1e6),
        }
    }
}

impl FromStr for Budget {
    type Err = String;

    /// A bare number is refused, since 0.02 could mean 2%.
    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim() == "off" {
            return Ok(Self::Off);
        }
        let number = text.trim().strip_suffix('%');
        number
            .and_then(|number| number.trim().parse::<f64>().ok())
            .filter(|percent| (0.01..=100.0).contains(percent))
            .map(|percent| Self::Ppm((percent * 1e4).round() as u64))
            .ok_or_else(|| format!("{text:?} is not an overhead; write 0.01% to 100%, or off"))
    }
}

impl std::fmt::Display for Budget {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Off => formatter.write_str("off"),
            Self::Ppm(ppm) => write!(formatter, "{}%", *ppm as f64 / 1e4),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_is_a_percentage_or_off() {
        for text in ["off", "2%", "0.5%", "100%"] {
            assert_eq!(text.parse::<Budget>().unwrap().to_string(), text);
        }
        assert_eq!("1 %".parse(), Ok(Budget::default()));
        for text in ["", "2", "0.02", "0%", "-1%", "101%", "nan%"] {
            let error = text.parse::<Budget>().unwrap_err();
            assert!(error.contains("0.01% to 100%, or off"), "{text}");
        }
    }
}
