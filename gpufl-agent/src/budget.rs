//! How much gpufl may slow a job down, and telling the shims.

use std::str::FromStr;
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use gpufl_store::Timestamp;

use crate::pipeline::Pipeline;

/// How long a request for exactness outlives its maker.
const LEASE: Duration = Duration::from_secs(5);
/// Shorter than the time until a shim that starts first reviews its cost.
const RENEWAL: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// Nothing is thinned, whatever other agents ask for.
    Off,
    /// In millionths of a job's run time.
    Ppm(u32),
}

impl Default for Budget {
    fn default() -> Self {
        Self::Ppm(20_000)
    }
}

impl Budget {
    /// As a part of a job's run time.
    pub fn share(self) -> Option<f64> {
        match self {
            Self::Off => None,
            Self::Ppm(ppm) => Some(f64::from(ppm) / 1e6),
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
            .map(|percent| Self::Ppm((percent * 1e4).round() as u32))
            .ok_or_else(|| format!("{text:?} is not an overhead; write 0.01% to 100%, or off"))
    }
}

impl std::fmt::Display for Budget {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Off => formatter.write_str("off"),
            Self::Ppm(ppm) => write!(formatter, "{}%", f64::from(*ppm) / 1e4),
        }
    }
}

/// Keeps the budget in the shims of the processes that are followed.
pub struct Teller {
    budget: Budget,
    told: Option<Instant>,
}

impl Teller {
    pub fn new(budget: Budget) -> Self {
        Self { budget, told: None }
    }

    /// It may be called at any rate.
    pub fn tell(&mut self, pipeline: &Pipeline) {
        if self.told.is_some_and(|told| told.elapsed() < RENEWAL) {
            return;
        }
        let addresses = {
            let overview = pipeline.overview.lock();
            overview
                .unwrap_or_else(PoisonError::into_inner)
                .shims
                .clone()
        };
        self.told = (!addresses.is_empty()).then(Instant::now);
        for address in addresses {
            let told = address.open().and_then(|shim| match self.budget {
                Budget::Off => shim.stay_exact_until(Timestamp::now().after(LEASE).0 as u64),
                Budget::Ppm(ppm) => shim.set_budget(ppm),
            });
            if let Err(error) = told {
                tracing::debug!("cannot give process {} its budget: {error}", address.pid);
            }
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
        assert_eq!("2 %".parse(), Ok(Budget::default()));
        for text in ["", "2", "0.02", "0%", "-1%", "101%", "nan%"] {
            let error = text.parse::<Budget>().unwrap_err();
            assert!(error.contains("0.01% to 100%, or off"), "{text}");
        }
    }
}
