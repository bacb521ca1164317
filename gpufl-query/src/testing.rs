//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// Makes a property test run the same cases every time.
pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
