//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 64,
        ..Config::default()
    }
}
